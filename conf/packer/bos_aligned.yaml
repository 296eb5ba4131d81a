_target_: pipeline.data.packers.bos_aligned.BosAligned
