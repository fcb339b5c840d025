# @package _global_
export:
  route: requantize
