_target_: pipeline.tasks.clean.run
runs: null  # as for task=compare; null: all in run_dir, or in outputs
delete: false  # false: only show what would go
