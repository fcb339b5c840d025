# @package _global_
# Does a head in FP16 repay its cycles?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: default,head_fp16
