_target_: pipeline.tasks.prepare.run
