"""Sets each quantizer's range from one pass of the float network over sample images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from rkqat.quant.histograms import Histograms
from rkqat.quant.network import Network
from rkqat.quant.ranges import (
    EVEN_SHARES,
    GEOMETRIC_SHARES,
    Candidates,
    Range,
    RangeSearch,
    int8_concats,
)

Method = Literal["sensitivity", "mse", "minmax"]
Probe = Callable[[list[Tensor]], Tensor]
"""Of the logits. Its squared gradient estimates the curvature of the loss to be kept small."""
Reader = Callable[[Mapping[str, Tensor]], None]
"""Takes all the tensors of one batch, by name. Outputs that end in a sigmoid stop before it."""


@torch.no_grad()
def calibrate(
    network: Network,
    batches: Iterable[Tensor],
    method: Method,
    probe: Probe,
    readers: Sequence[Reader] = (),
) -> None:
    """`readers` share the pass over the images."""
    placement, device = network.placement, network.device
    zero = torch.zeros((), device=device)
    ranges = dict.fromkeys(set(placement.tensors) - placement.unit_range, (zero, zero))
    histograms, names = Histograms(device), sorted(placement.adjustable)
    folded, by_effect = network.for_inference(quantized=False), method == "sensitivity"
    for batch in batches:
        seen: dict[str, Tensor] = {}
        with torch.set_grad_enabled(by_effect):
            pixels = batch.to(device).float().requires_grad_(by_effect)
            logits = folded(pixels, logits=True, observe=seen.__setitem__)
            if by_effect:
                gradients = torch.autograd.grad(probe(logits), [seen[name] for name in names])
        if by_effect:
            _count_by_gradient(histograms, network, seen, dict(zip(names, gradients, strict=True)))
        elif method == "mse":
            for name in names:
                histograms.add((name, 0), seen[name])
        for name, (low, high) in ranges.items():
            ranges[name] = low.minimum(seen[name].amin()), high.maximum(seen[name].amax())
        for read in readers:
            read(seen | dict(zip(network.graph.outputs, logits, strict=True)))
    if method != "minmax":
        ranges |= _search(network, by_effect, histograms, {name: ranges[name] for name in names})
    for name, (low, high) in ranges.items():
        if name not in network.shared_from:
            network.quantizer(name).set_range(low, high)


def _count_by_gradient(
    histograms: Histograms,
    network: Network,
    tensors: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
) -> None:
    joined = {op.outputs[0]: op.inputs for op in int8_concats(network)}
    for name, gradient in gradients.items():
        parts = [tensors[each] for each in joined.get(name, [name])]
        by_part = gradient.split([part.shape[1] for part in parts], 1)
        for index, (values, own) in enumerate(zip(parts, by_part, strict=True)):
            histograms.add((name, index), values, own)


def _search(
    network: Network, by_effect: bool, histograms: Histograms, extremes: Mapping[str, Range]
) -> dict[str, Range]:
    shares = GEOMETRIC_SHARES if by_effect else EVEN_SHARES
    symmetric = network.scheme.symmetric_activations
    search = RangeSearch(
        {name: Candidates.within(*ends, shares, symmetric) for name, ends in extremes.items()},
        histograms.read(),
    )
    # A moving average of several tensors' ranges would suit none of them.
    if by_effect and network.scheme.scale != "ema":
        search.share_concat_quantizers(network)
    return search.ranges()
