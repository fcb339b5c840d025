"""Gradient norms, and clipping by them."""

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from rkqat.quant.network import Network


def measure_and_clip_gradients(
    network: Network, max_norm: float | None, loss_scale: float
) -> dict[str, Tensor]:
    """Return the L2 norms before clipping, by metric name.

    The gradients still carry float16's `loss_scale`, since a fused optimizer removes it itself.
    That is also why Lightning's own clipping refuses these optimizers.
    """
    norms = {}
    for name, module in {"weights": network.convs, "scales": network.quantizers}.items():
        if gradients := [each.grad for each in module.parameters() if each.grad is not None]:
            norms[f"gradient_norm_{name}"] = get_total_norm(gradients) / loss_scale
    total_norm = torch.stack(list(norms.values())).norm()
    if max_norm is not None:
        clip_grads_with_norm_(network.parameters(), max_norm, total_norm)
    return {"gradient_norm": total_norm} | norms
