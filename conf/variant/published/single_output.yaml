# @package _global_
control: single_output
report:
  label: "mistake: PTQ of one output, on raw files"
