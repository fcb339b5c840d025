# @package _global_
calibration:
  source: folder
  path: ???
  images: 200
report:
  label: site calibration
