# @package _global_
# Is the gain from QAT, from calibration or from fine-tuning?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      control: null,calibration,fp16,float_training
