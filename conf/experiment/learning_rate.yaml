# @package _global_
# How much does the peak rate matter?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      train.lr: 3e-6,3e-5,3e-4
