# @package _global_
train:
  close_mosaic: 0
