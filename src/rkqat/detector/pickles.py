"""Unpickles nothing but tensors, plain data and the layers of torch and ultralytics."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from rkqat.detector.library import torch_safe_load
from rkqat.errors import RkqatError


class _Unused:
    """Takes the place of a training loss that was saved with its model."""


def _builtin_type(name: str) -> type:
    return {"set": set}[name]


# Ultralytics 8.0 kept its losses elsewhere, and saved through dill wherever that was installed.
OF_EARLY_VERSIONS: list[Any] = [
    (_Unused, "ultralytics.yolo.utils.loss.v8DetectionLoss"),
    (_Unused, "ultralytics.yolo.utils.loss.BboxLoss"),
    (_Unused, "ultralytics.yolo.utils.tal.TaskAlignedAssigner"),
    (_builtin_type, "dill._dill._load_type"),
]


def read_checkpoint(path: Path) -> dict[str, Any]:
    torch.serialization.add_safe_globals(OF_EARLY_VERSIONS)
    try:
        with tempfile.TemporaryDirectory(prefix="rkqat-") as folder:
            # Ultralytics drops the apostrophes from a path, and renames some files' names.
            (copy := Path(folder, "checkpoint.pt")).write_bytes(path.read_bytes())
            return torch_safe_load(str(copy), safe_only=True)[0]
    except (TypeError, AttributeError, ImportError, KeyError, RuntimeError, ValueError) as error:
        if foreign := re.search(r"GLOBAL (\S+)", str(error.__cause__)):
            raise RkqatError(
                f"{path} was not loaded: it asks for {foreign[1]}, and code other than the layers "
                "of torch and ultralytics is never run. If you trust it, export it to ONNX with "
                "the code that trained it."
            ) from error
        raise RkqatError(
            f"{path} was not loaded: it is damaged, or is not a checkpoint that ultralytics saved."
        ) from error
