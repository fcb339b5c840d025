"""The exponential moving average (EMA) of a network's weights, scales and BatchNorm statistics."""

import copy
import math
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from rkqat.quant.network import Network
from rkqat.training.module import QatModule


def compute_ema_decay(decay: float, warmup_steps: int | None, step: int) -> float:
    """The decay for the update after `step` steps. It is corrected for bias as in Adam, so the
    untrained weights have no part in the average."""
    corrected = 1 - (1 - decay) / (1 - decay**step)
    if warmup_steps is None:
        return corrected
    return min(corrected, decay * (1 - math.exp(-step / warmup_steps)))


class WeightEma(Callback):
    def __init__(self, module: QatModule, decay: float, warmup_steps: int | None) -> None:
        self.module, self.decay, self.warmup_steps = module, decay, warmup_steps
        self.network: Network = copy.deepcopy(module.network).requires_grad_(False)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        self.module.reestimate_bn_if_due(self.network, batch_index=args[1])

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.module.has_stepped:
            averages, values = (
                [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
                for network in (self.network, self.module.network)
            )
            decay = compute_ema_decay(self.decay, self.warmup_steps, trainer.global_step)
            get_ema_multi_avg_fn(decay)(averages, values, None)

    def state_dict(self) -> dict[str, Any]:
        return self.network.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.network.load_state_dict(state_dict)
