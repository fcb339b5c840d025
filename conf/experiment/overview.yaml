# @package _global_
# The main axes, one change at a time from the defaults.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: default,bn_80,bn_90,bn_never,head_fp16,scales_ema,scales_fixed,requantize,calibration_alone
