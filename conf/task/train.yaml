_target_: pipeline.tasks.train.run
