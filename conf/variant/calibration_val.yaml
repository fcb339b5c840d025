# @package _global_
calibration:
  source: val
