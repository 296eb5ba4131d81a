_target_: pipeline.tasks.inspect.run
step: 1  # as numbered in metrics.jsonl
