_target_: pipeline.data.packers.stream.Stream
