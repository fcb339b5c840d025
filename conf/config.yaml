# Every key is explained in docs/configuration.md.
defaults:
  - model: demo
  - data: demo
  - qat: default
  - train: default
  - augment: default
  - teacher: default
  - calibration: default
  - export: default
  - rknn: default
  - wandb: default
  - report: default
  - run: default
  - _self_
  - experiment: null
  - variant: null
  - override hydra/job_logging: rkqat
  - override hydra/help: rkqat

control: null
seed: 0

hydra:
  job:
    name: train
    chdir: false
  # A resumed run goes on in its own folder, and keeps the record of how it was started.
  run:
    dir: ${run_folder:${train.resume},outputs/${now:%Y-%m-%d_%H-%M-%S_%f}}
  output_subdir: ${unless_run:${train.resume},.hydra}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: rkqat.cli.SweepHooks
