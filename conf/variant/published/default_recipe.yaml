# @package _global_
# rkqat's own defaults in place of the article's recipe.
defaults:
  - /qat/default@qat
  - /train/default@train
  - /augment/default@augment
  - /calibration/default@calibration
  - _self_

report:
  label: rkqat's defaults, all INT8
