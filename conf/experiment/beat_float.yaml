# @package _global_
# One run, without training labels, that teaches the model a larger model's detections on the site.
defaults:
  - override /augment: ultralytics

teacher:
  name: yolov8s
  imgsz: 640
train:
  epochs: 12
  batch_size: 8
  lr: 1.0e-3
  weight_lr_per_step: 10
  close_mosaic: 1
  holdout_checks: 4
augment:
  hsv_h: 0
  hsv_s: 0
  hsv_v: 0
