# @package _global_
# The default recipe with three seeds, beside its controls and the toolkit's three algorithms.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: default,seed_1,seed_2,calibration_alone,float_training,kl_divergence,mmse
