# @package _global_
control: fp16
report:
  label: FP16
