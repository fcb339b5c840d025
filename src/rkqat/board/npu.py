"""The board's NPU, through rknn-toolkit-lite2."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np


class BoardError(Exception):
    """A fault that the user can mend."""


class Npu:
    def __init__(self, model: Path, toolkit_version: str) -> None:
        try:
            from rknnlite.api import RKNNLite
        except ImportError as error:
            raise BoardError(
                f"This needs a Rockchip board with rknn-toolkit-lite2 {toolkit_version} or newer: "
                f"{error}"
            ) from error
        self.runtime = RKNNLite()
        if self.runtime.load_rknn(str(model)) or self.runtime.init_runtime():
            raise BoardError(
                f"The runtime refused {model}; its reason is above. Is the model built for this "
                f"chip, and is librknnrt.so {toolkit_version} or newer?"
            )
        self.version = checked_version(self.runtime.get_sdk_version() or "", toolkit_version)

    def infer(self, image: np.ndarray) -> list[np.ndarray]:
        outputs = self.runtime.inference([image[None]], data_format=["nhwc"])
        if outputs is None:
            raise BoardError("Inference failed; the runtime's reason is above.")
        return [output[0] for output in outputs]


def checked_version(reported: str, toolkit_version: str) -> str:
    """librknnrt's version. One older than the toolkit may load a model and then miscompute it."""
    found = re.search(r"API: *(\d+\.\d+\.\d+)", reported)
    if not found:
        raise BoardError(f"The runtime did not give its version. It said: {reported!r}")
    if _numbers(found[1]) < _numbers(toolkit_version):
        raise BoardError(
            f"librknnrt is {found[1]}, but the model was built with toolkit {toolkit_version}. "
            f"Replace the board's librknnrt.so with {toolkit_version} or newer."
        )
    return found[1]


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
