# From the repository's root:
#   wandb sweep --project rkqat scripts/wandb_sweep.yaml
#   wandb agent ENTITY/rkqat/SWEEP_ID
# As shipped it runs the demo. Add your model and data keys to `command`.
program: train.py
# A grid, since an adaptive search on this metric would be tuning on the scored images.
method: grid
metric:
  name: rknn/disagreement
  goal: minimize
parameters:
  qat.freeze_bn_at:
    values: [0, 0.8, 0.9, null]
  qat.scale:
    values: [learned, ema, fixed]
  qat.regions:
    values: ["[backbone,neck,head]", "[backbone,neck]"]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - ${args_no_hyphens}
