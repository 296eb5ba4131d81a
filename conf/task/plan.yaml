_target_: pipeline.tasks.plan.run
