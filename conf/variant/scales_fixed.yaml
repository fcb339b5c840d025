# @package _global_
qat:
  scale: fixed
