# @package _global_
qat:
  scale: ema
