"""Reads the layer table that the compiler prints during a build."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from rkqat.errors import RkqatError

TITLE = "Network Layer Information Table"
BORDERS = {"InputOperator", "OutputOperator"}


class Layer(NamedTuple):
    name: str
    type: str
    dtype: str
    device: str
    cycles: int
    traffic_kb: int

    @property
    def computes(self) -> bool:
        """Whether it does more than hand data over or change its type."""
        return self.type not in BORDERS and self.type != "exDataConvert"

    @property
    def is_float(self) -> bool:
        return self.computes and "FLOAT" in self.dtype

    @property
    def on_cpu(self) -> bool:
        return self.type not in BORDERS and self.device != "NPU"


def read_layer_table(log: Path) -> list[Layer]:
    _, title, table = log.read_text(errors="replace").rpartition(TITLE)
    # After the title: a rule, the header, a rule, the rows and a rule.
    parts = re.split(r"^.*-{20}$", table, maxsplit=3, flags=re.MULTILINE)
    try:
        header, rows = (part.strip("\n").splitlines() for part in parts[1:3])
        layers = [_layer(_cells(header[0], row)) for row in rows]
    except ValueError, LookupError:
        layers = []
    if not title or not layers:
        raise RkqatError(f"The compiler's layer table in {log} is missing or unreadable.")
    return layers


def _cells(header: str, row: str) -> dict[str, str]:
    """Cut at the header's positions: columns differ between targets, and cells may be empty."""
    titles = list(re.finditer(r"\S+", header))
    ends = [title.start() for title in titles[1:]] + [len(row)]
    return {t[0]: row[t.start() : end].strip() for t, end in zip(titles, ends, strict=True)}


def _layer(cells: dict[str, str]) -> Layer:
    return Layer(
        name=cells["FullName"].partition(":")[2] or f"{cells['OpType']}#{cells['ID']}",
        type=cells["OpType"],
        dtype=cells["DataType"],
        device=cells["Target"],
        cycles=int(cells["Cycles(DDR/NPU/Total)"].split("/")[2]),
        traffic_kb=int(cells["RW(KB)"]),
    )


def summarise(layers: list[Layer]) -> dict[str, Any]:
    return {
        "layers": len(layers),
        "cycles": sum(layer.cycles for layer in layers),
        "memory_traffic_kb": sum(layer.traffic_kb for layer in layers),
        "float_layers": [layer.name for layer in layers if layer.is_float],
        "cpu_layers": [layer.name for layer in layers if layer.on_cpu],
    }
