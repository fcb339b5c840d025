# `rkqat convert`: a run that calibrates and does not train.
defaults:
  - config
  - override model: custom
  - override data: calibration
  - override hydra/help: convert
  - _self_

train:
  epochs: 0
