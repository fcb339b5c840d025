# @package _global_
qat:
  freeze_bn_at: 0.8
