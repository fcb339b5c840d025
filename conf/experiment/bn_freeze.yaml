# @package _global_
# When should BN freeze, and should the scales freeze with it?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: default,bn_never,bn_80,bn_90,bn_80_free_scales,bn_90_free_scales,bn_80_textbook
