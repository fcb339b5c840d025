# @package _global_
train:
  close_mosaic: 0
report:
  label: mosaic never closed
