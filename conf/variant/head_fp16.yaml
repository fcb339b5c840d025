# @package _global_
qat:
  regions: [backbone, neck]
