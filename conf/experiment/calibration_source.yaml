# @package _global_
# Does calibrating on the scored images flatter a model?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      calibration.source: train,val
