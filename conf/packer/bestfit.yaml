_target_: pipeline.data.packers.bestfit.BestFit
isolate: true
