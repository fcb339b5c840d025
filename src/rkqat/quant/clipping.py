"""The fraction of each activation tensor that its quantizer clips."""

import torch
from torch import Tensor

from rkqat.quant.grid import HIGHEST, LOWEST
from rkqat.quant.network import Network


@torch.no_grad()
def measure_clipped_fractions(network: Network, pixels: Tensor) -> dict[str, float]:
    """By tensor name, for the tensors whose range is calibrated or trained."""
    network, fractions = network.for_inference(), {}

    def record_fraction(name: str, values: Tensor) -> None:
        if name in network.placement.adjustable:
            grid = network.quantizer(name).grid()
            levels = (values / grid.scale).round_().add_(grid.zero_point)
            fractions[name] = float(((levels < LOWEST) | (levels > HIGHEST)).sum() / levels.numel())

    if network.placement.adjustable:
        network(pixels, observe=record_fraction)
    return fractions
