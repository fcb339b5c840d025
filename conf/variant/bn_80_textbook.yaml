# @package _global_
qat:
  freeze_bn_at: 0.8
  bn_reestimation: false
report:
  label: "mistake: BN frozen at 0.8 without re-estimation"
