# @package _global_
report:
  label: QAT, head in FP16
