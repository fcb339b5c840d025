# @package _global_
# Mosaic never, until the last epoch, or to the end? Scale and translation are the same in all.
train:
  epochs: 2
augment:
  scale: 0.5
  translate: 0.1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      train.close_mosaic: all,1,0
