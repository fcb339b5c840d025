# @package _global_
# Learned scales, a moving average, or the calibrated ones?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      qat.scale: learned,ema,fixed
