# The defaults of ultralytics' trainer.
defaults:
  - default
  - _self_

hsv_h: 0.015
hsv_s: 0.7
hsv_v: 0.4
scale: 0.5
translate: 0.1
