"""Which layers to keep in FP16: the order in which they help, and the twins that result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rkqat.analysis.sensitivity import Shifts
from rkqat.detector.model import Detector, layer_of
from rkqat.quant.network import Network
from rkqat.quant.placement import KEEP_THE_GRID, Placement, grid_owner, place

Convs = frozenset[str]


@dataclass(frozen=True)
class Hybrids:
    """The run's twin, with more of its convolutions in FP16."""

    detector: Detector
    twin: Network
    rounds_adds: bool

    @cached_property
    def int8_convs(self) -> Convs:
        return frozenset(op.name for op in self.twin.graph.convs) & self.twin.placement.int8_ops

    def placement(self, convs: Convs) -> Placement:
        fp16 = self.detector.with_whole_layers(self._already | convs)
        return place(self.twin.graph, self.twin.placement.int8_ops - fp16, self.rounds_adds)

    def network(self, convs: Convs) -> Network:
        graph, original = self.twin.graph, self.detector.network
        layers = {
            op.name: (original if op.name in convs else self.twin).conv(op) for op in graph.convs
        }
        network = Network(graph, layers, self.placement(convs), self.twin.scheme)
        for tensor in network.placement.tensors:
            source = self.twin.quantizer(self._owners[tensor])
            network.quantizer(tensor).load_state_dict(source.state_dict())
        return network.to(self.twin.device).requires_grad_(False)

    def shift_left(self, convs: Convs, shifts: Shifts) -> float:
        placement = self.placement(convs)
        rounded = placement.rounded_when_written | placement.rounded_when_read
        owners = sorted({self._owners[tensor] for tensor in rounded})
        of_weights = sum(shifts.weights[name] for name in sorted(self.int8_convs - convs))
        return of_weights + sum(shifts.tensors[name] for name in owners)

    def path(self, shifts: Shifts) -> Iterator[Convs]:
        """Growing sets. Each step removes the most shift for each layer that it adds."""
        chosen, groups = Convs(), self._groups()
        while options := [
            chosen | g for g in groups if not g <= chosen and chosen | g < self.int8_convs
        ]:
            left = self.shift_left(chosen, shifts)
            gains = [(left - self.shift_left(o, shifts)) / len(o - chosen) for o in options]
            chosen = options[gains.index(max(gains))]
            yield chosen

    def trimmed(self, convs: Convs, shifts: Shifts, most_left: float) -> Convs:
        """A step can overshoot. This gives back what is spare, cheapest first."""
        layers = [self.detector.ops_matching(f"model.{layer_of(name)}") for name in sorted(convs)]
        options = [convs - spare for spare in [*layers, *self._groups()] if convs & spare]
        left = {option: self.shift_left(option, shifts) for option in options}
        if not (enough := [option for option in left if left[option] <= most_left]):
            return convs
        now = self.shift_left(convs, shifts)
        best = min(enough, key=lambda option: (left[option] - now) / len(convs - option))
        return self.trimmed(best, shifts, most_left)

    def patterns(self, convs: Convs) -> list[str]:
        """For qat.fp16_layers, in network order, with whole layers under their own names."""
        names = [op.name for op in self.twin.graph.convs if op.name in convs]
        layers = (f"model.{layer_of(name)}" for name in names)
        shortest = (
            layer if self.detector.ops_matching(layer) <= convs else name
            for name, layer in zip(names, layers, strict=True)
        )
        return list(dict.fromkeys(shortest))

    def _groups(self) -> list[Convs]:
        """A tensor stays unrounded only if its writer and all its readers are FP16."""
        graph, groups = self.twin.graph, {Convs([name]) for name in self.int8_convs}

        def around(tensor: str) -> Iterator[str]:
            for op in graph.ops:
                if tensor in op.inputs + op.outputs:
                    # Other operations follow their layer.
                    whole = f"model.{layer_of(op.name)}"
                    yield from self.detector.ops_matching(op.name if op.kind == "conv" else whole)
                if tensor in op.inputs and op.kind in KEEP_THE_GRID:
                    yield from (name for part in op.outputs for name in around(part))

        groups |= {self.int8_convs & {*around(t)} for t in self.twin.placement.rounded_when_written}
        return sorted(filter(None, groups), key=sorted)

    @cached_property
    def _already(self) -> set[str]:
        return {op.name for op in self.twin.graph.convs} - self.int8_convs

    @cached_property
    def _owners(self) -> dict[str, str]:
        """For each tensor that a hybrid may round, the twin's tensor whose grid it has."""
        graph, placement = self.twin.graph, self.twin.placement
        written = [t for op in graph.ops if op.name in placement.int8_ops for t in op.outputs]
        return {t: grid_owner(graph, placement, t) for t in [*written, *placement.tensors]}
