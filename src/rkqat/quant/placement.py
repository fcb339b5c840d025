"""Where quantizers go. These rules serve both training and export."""

from collections.abc import Collection
from dataclasses import dataclass

from rkqat.quant.graph import INPUT, Graph

KEEP_THE_GRID = {"split", "maxpool", "resize"}
"""Operations that only pick among their input's values, and so need no quantizer."""


@dataclass(frozen=True)
class Placement:
    int8_ops: frozenset[str] = frozenset()
    rounded_when_written: frozenset[str] = frozenset()
    """Tensors that an INT8 operation writes."""
    rounded_when_read: frozenset[str] = frozenset()
    """FP16 tensors that are rounded for their INT8 readers only."""
    declared: frozenset[str] = frozenset()
    """Tensors that have a grid in the ONNX file but are not rounded in training. The toolkit
    needs one between a convolution and its activation to choose INT8, but then fuses the two."""
    unit_range: frozenset[str] = frozenset()
    """Pixels and probabilities: they span 0 to 1, whatever the calibration images show."""

    @property
    def tensors(self) -> list[str]:
        return sorted(self.rounded_when_written | self.rounded_when_read | self.declared)

    @property
    def adjustable(self) -> frozenset[str]:
        """The tensors whose ranges matter to the result and may be chosen."""
        return (self.rounded_when_written | self.rounded_when_read) - self.unit_range


def place(graph: Graph, int8_ops: Collection[str], round_adds: bool = True) -> Placement:
    written, read, declared, on_a_grid = (set[str]() for _ in range(4))
    unit_range = {INPUT}
    for op in graph.ops:
        if op.name not in int8_ops:
            continue
        read.update(tensor for tensor in op.inputs if tensor not in on_a_grid)
        on_a_grid.update(op.outputs)
        if op.kind == "add" and not round_adds:
            declared.update(op.outputs)
        elif op.kind not in KEEP_THE_GRID:
            written.update(op.outputs)
        if op.activation:
            declared.add(op.preactivation)
        if op.activation == "sigmoid":
            unit_range.update(op.outputs)
    return Placement(*map(frozenset, (int8_ops, written, read, declared, unit_range)))


def grid_owner(graph: Graph, placement: Placement, tensor: str) -> str:
    """The tensor whose quantizer decides the grid on which an INT8 operation reads this one."""
    if tensor in placement.tensors:
        return tensor
    writer = next(op for op in graph.ops if tensor in op.outputs)
    return grid_owner(graph, placement, writer.inputs[0])
