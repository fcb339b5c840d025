"""Reads each output's INT8 grid from the table that the toolkit writes into a .rknn."""

import ast
import re
from pathlib import Path
from typing import Any

import torch

from rkqat.quant.grid import grid_spanning

TABLE = re.compile(rb"'quant_tab': (\{[^\0]*?\}), 'dynamic_shapes'")


def output_scales(model: Path, names: list[str]) -> list[dict[str, Any]]:
    """`dtype`, `scale` and `zero_point`; None for what does not apply, or what the file omits."""
    found = TABLE.search(model.read_bytes())
    table = ast.literal_eval(found[1].decode()) if found else {}
    return [_described(table.get(name, {})) for name in names]


def _described(entry: dict[str, Any]) -> dict[str, Any]:
    if not entry.get("max"):
        return {"dtype": entry.get("dtype"), "scale": None, "zero_point": None}
    # Where the toolkit calibrated, it gives only the range.
    grid = grid_spanning(torch.tensor(entry["min"][0]), torch.tensor(entry["max"][0]))
    (scale,), (zero,) = entry["scale"] or [grid.scale], entry["zero_point"] or [grid.zero_point]
    return {"dtype": "int8", "scale": float(scale), "zero_point": int(zero)}
