# @package _global_
control: float_training
report:
  label: float training, then PTQ
