"""How close each convolution's output stays to the float model's, in PyTorch's twins."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rkqat.hardware import side_by_side
from rkqat.job import Job
from rkqat.quant.calibration import calibrate
from rkqat.quant.network import Network
from rkqat.quant.placement import place
from rkqat.training.distillation import CurvatureProbe

TINY = 1e-20


def ptq_twin(job: Job) -> Network:
    """The toolkit's `normal` algorithm: ranges that span the extremes, and nearest rounding."""
    network = job.detector.network
    twin = network.with_placement(place(network.graph, job.detector.regions.keys()))
    batches = (torch.from_numpy(image)[None] for image in job.calibration_images())
    calibrate(twin, batches, "minmax", CurvatureProbe())
    return twin


def similarities(
    reference: Network, twins: Mapping[str, Network], images: Iterable[np.ndarray]
) -> list[dict[str, Any]]:
    """For each convolution and twin, the cosine and the signal-to-noise ratio in dB."""
    reference, convs = reference.for_inference(), reference.graph.convs
    settled = [twin.for_inference() for twin in twins.values()]

    @torch.no_grad()
    def sums_for(image: np.ndarray) -> Tensor:
        pixels = torch.from_numpy(image)[None].to(reference.device)
        expected = _convolved(reference, pixels)
        return torch.tensor(
            [[*map(_sums, expected, _convolved(twin, pixels), strict=True)] for twin in settled]
        ).double()

    totals = sum(side_by_side(sums_for, images), torch.tensor(TINY)).transpose(0, 1).tolist()
    return [
        {"layer": op.name}
        | {name: _figures(*sums) for name, sums in zip(twins, by_twin, strict=True)}
        for op, by_twin in zip(convs, totals, strict=True)
    ]


def _convolved(network: Network, pixels: Tensor) -> list[Tensor]:
    seen: dict[str, Tensor] = {}
    network(pixels, observe=seen.__setitem__)
    tensors = []
    for op in network.graph.convs:
        values = seen[name := op.outputs[0]]
        if name in network.placement.rounded_when_written:
            values = network.quantizer(name).grid().snap(values)
        # Box logits mean the same at any offset, and calibration moves them.
        is_boxes = name in network.graph.outputs[::2]
        tensors.append(values.unflatten(1, (4, -1)).softmax(2) if is_boxes else values)
    return tensors


def _sums(expected: Tensor, actual: Tensor) -> list[float]:
    return [float(each.square().sum()) for each in (expected, actual, actual - expected)]


def _figures(signal: float, actual: float, noise: float) -> dict[str, float]:
    cosine = (signal + actual - noise) / 2 / math.sqrt(signal * actual)
    return {"cosine": min(max(cosine, -1), 1), "snr_db": 10 * math.log10(signal / noise)}
