# @package _global_
# A practitioner's recipe for YOLOv8s on COCO, and its claims. docs/ablations.md says where this
# departs from the article, and why. scripts/get_coco.py makes data.root.
defaults:
  - override /model: yolov8s
  - override /data: coco
  - override /augment: ultralytics

qat:
  regions: [backbone, neck]
  activations: symmetric
  scale_lr: 1.0e-4
  freeze_bn_at: null
train:
  loss: detection
  epochs: 30
  batch_size: 8
  accumulate_batches: 8  # to the nominal batch of 64 images
  lr: 1.0e-4
  weight_lr_per_step: null
  weight_decay: 5.0e-4
  warmup: 0.0333
  gradient_clip_norm: 10
  ema_decay: 0.9999
  ema_warmup_steps: 2000
  close_mosaic: ${share:0.333,${train.epochs}}  # 10 of 30, and in proportion for a shorter run
  holdout_checks: ${train.epochs}
  keep: best
calibration:
  images: 500
  method: mse
  rounding: nearest

report:
  claims:
    - {setting: FP16, claimed: 44.8, label: FP16}
    - {setting: Toolkit PTQ, claimed: 38.7, label: FP16, stage: rknn_ptq}
    - setting: Toolkit PTQ, with one output and raw files
      claimed: 38.7
      label: "mistake: PTQ of one output, on raw files"
    - {setting: Toolkit PTQ from FP32, claimed: 41.3, label: FP16, stage: rknn_ptq}
    - {setting: "QAT, head quantized", claimed: 42.1, label: "QAT, head quantized"}
    - {setting: "QAT, head in FP16", claimed: 44.6, label: "QAT, head in FP16"}
    - setting: QAT, against FP16
      claimed: -0.2
      label: QAT, head in FP16
      minus: FP16
    - setting: QAT, against FP16, with rkqat's defaults
      claimed: -0.2
      label: rkqat's defaults, all INT8
      minus: FP16
    - setting: Head in FP16, against quantized
      claimed: 2.5
      label: QAT, head in FP16
      minus: QAT, head quantized
    - setting: Calibrating on site images
      claimed: 0.4
      label: site calibration
      minus: QAT, head in FP16
    - setting: Mosaic never closed
      claimed: -3
      label: mosaic never closed
      minus: QAT, head in FP16
    - {setting: File size, claimed: 14.2, unit: MB, label: "QAT, head in FP16"}
    - {setting: Time for a frame on RK3588, claimed: 42.6, unit: ms}
    - {setting: Extra time for the FP16 head, claimed: 3, unit: ms}
    - setting: Similarity at P3 under PTQ
      claimed: 0.87
      unit: cosine
      label: rkqat's defaults, all INT8
      stage: rknn_ptq
      layer: model.15.cv2
    - setting: Similarity at P3 under QAT, with rkqat's defaults
      claimed: 0.97
      unit: cosine
      label: rkqat's defaults, all INT8
      layer: model.15.cv2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: published/fp16,published/head_int8,published/head_fp16,published/mosaic_never_closed,published/float_training,published/single_output,published/default_recipe
