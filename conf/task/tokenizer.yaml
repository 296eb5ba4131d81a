_target_: pipeline.tasks.tokenizer.run
