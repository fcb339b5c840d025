# @package _global_
qat:
  freeze_bn_at: 0.9
  freeze_scale_at: null
