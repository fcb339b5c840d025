"""The optimizer, with rates that suit weights, biases and scales."""

import torch

from rkqat.config import QatConfig, TrainConfig
from rkqat.quant.grid import weight_grid
from rkqat.quant.network import Network

MOMENTUM = 0.9


def make_optimizer(network: Network, train: TrainConfig, qat: QatConfig) -> torch.optim.Optimizer:
    vectors = [parameter for parameter in network.convs.parameters() if parameter.ndim == 1]
    scales = [parameter for parameter in network.quantizers.parameters() if parameter.requires_grad]
    groups = [{"params": vectors, "lr": train.lr}, {"params": scales, "lr": qat.scale_lr}]
    for weight in network.convs.parameters():
        if weight.ndim > 1:
            # Layers' INT8 steps differ a hundredfold, so one rate is too much for some of them.
            factor = train.weight_lr_per_step
            relative = factor * float(weight_grid(weight).scale.median()) if factor else 1
            groups.append(
                {"params": [weight], "lr": train.lr * relative, "weight_decay": train.weight_decay}
            )
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True, fused=True)
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)
