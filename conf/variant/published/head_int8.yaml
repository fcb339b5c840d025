# @package _global_
qat:
  regions: [backbone, neck, head]
export:
  route: requantize
report:
  label: QAT, head quantized
