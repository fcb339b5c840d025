# @package _global_
# Trained scales in the .rknn, or the toolkit's own calibration of the trained weights?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      export.route: qdq,requantize
