"""A network as a list of the operations that the NPU runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

INPUT = "images"
Kind = Literal["conv", "add", "concat", "split", "maxpool", "resize"]


@dataclass(frozen=True)
class Op:
    """One operation on named tensors. A convolution includes its BN and its activation."""

    name: str
    kind: Kind
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def activation(self) -> str | None:
        return self.attributes.get("activation")

    @property
    def preactivation(self) -> str:
        """The name of the tensor between a convolution and its activation."""
        return f"{self.name}.preactivation"


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    """In an order in which they can run."""
    outputs: tuple[str, ...]

    @property
    def convs(self) -> list[Op]:
        return [op for op in self.ops if op.kind == "conv"]

    @cached_property
    def released_tensors(self) -> dict[str, list[str]]:
        """By operation name, the intermediate tensors that no later operation reads."""
        last_readers = {tensor: op.name for op in self.ops for tensor in op.inputs}
        released: dict[str, list[str]] = {op.name: [] for op in self.ops}
        for tensor, reader in last_readers.items():
            if tensor not in self.outputs:
                released[reader].append(tensor)
        return released

    def readers(self, tensor: str) -> Iterator[Op]:
        return (op for op in self.ops if tensor in op.inputs)


def unique_name(name: str, ops: Iterable[Op]) -> str:
    taken = {op.name for op in ops}
    return next(n for n in (name, *(f"{name}{i}" for i in range(2, 99))) if n not in taken)
