"""Chooses activation ranges by the weighted squared error that each candidate would cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from rkqat.quant.graph import Op
from rkqat.quant.grid import grid_spanning, symmetric_ends
from rkqat.quant.histograms import Part
from rkqat.quant.network import Network
from rkqat.quant.placement import grid_owner

Range = tuple[Tensor, Tensor]
EVEN_SHARES = torch.linspace(1, 1 / 200, 200)
GEOMETRIC_SHARES = 0.05 ** torch.linspace(0, 1, 200)


@dataclass(frozen=True)
class Candidates:
    """Ranges for one tensor, from the widest down."""

    lows: Tensor
    highs: Tensor

    @classmethod
    def within(cls, low: Tensor, high: Tensor, shares: Tensor, symmetric: bool) -> Candidates:
        """An asymmetric range keeps its lower end, which SiLU bounds anyway."""
        shares = shares.to(low.device)
        if symmetric:
            return cls(*symmetric_ends(low * shares, high * shares))
        return cls(low.expand_as(shares), high * shares)

    def costs(self, values: Tensor, weights: Tensor) -> Tensor:
        """What clipping and rounding together cost at each range."""
        grids = grid_spanning(self.lows[:, None], self.highs[:, None])
        return grids.snap(values).sub_(values).square_() @ weights

    def best(self, costs: Tensor) -> Range:
        return self.lows[costs.argmin()], self.highs[costs.argmin()]


class RangeSearch:
    def __init__(
        self, candidates: Mapping[str, Candidates], histograms: Mapping[Part, tuple[Tensor, Tensor]]
    ) -> None:
        self.candidates, self.histograms = candidates, histograms
        self.costs = {part: self._costs_on(part[0], part) for part in histograms}
        self.totals = {
            name: torch.stack([cost for part, cost in self.costs.items() if part[0] == name]).sum(0)
            for name in candidates
        }

    def ranges(self) -> dict[str, Range]:
        return {name: each.best(self.totals[name]) for name, each in self.candidates.items()}

    def share_concat_quantizers(self, network: Network) -> None:
        """Makes a concat's inputs use its quantizer, where that beats rounding them twice."""
        concats = int8_concats(network)
        free = set(self.candidates) - {op.outputs[0] for op in concats}
        for op in concats:
            owners = [grid_owner(network.graph, network.placement, each) for each in op.inputs]
            shared = self._share(op.outputs[0], owners, free)
            network.share_quantizer(op.outputs[0], shared)
            free -= set(shared)

    def _share(self, concat: str, owners: list[str], free: set[str]) -> tuple[str, ...]:
        extra = {
            name: self._costs_on(concat, (name, 0)) - self.totals[name].min()
            for name in owners
            if name in free
        }
        options = {
            group: torch.stack(
                [extra[name] for name in group]
                + [self.costs[concat, i] for i, owner in enumerate(owners) if owner not in group]
            ).sum(0)
            for size in range(len(extra) + 1)
            for group in combinations(extra, size)
        }
        best, self.totals[concat] = min(options.items(), key=lambda each: float(each[1].min()))
        return best

    def _costs_on(self, tensor: str, part: Part) -> Tensor:
        return self.candidates[tensor].costs(*self.histograms[part])


def int8_concats(network: Network) -> list[Op]:
    int8 = network.placement.int8_ops
    return [op for op in network.graph.ops if op.kind == "concat" and op.name in int8]
