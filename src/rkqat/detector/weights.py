"""Finds the checkpoint file for a model. There is no fallback to random weights."""

from pathlib import Path

from rkqat.download import download
from rkqat.errors import RkqatError
from rkqat.storage import cache_root

DEMO_CHECKPOINT = Path(__file__).with_name("demo.pt")
RELEASE = "https://github.com/ultralytics/assets/releases/download/v8.3.0"


def locate_weights(name: str, weights: Path | None) -> Path:
    if weights is not None:
        if not weights.is_file():
            raise RkqatError(f"model.weights: {weights} is not a file.")
        return weights
    if name == "demo":
        return DEMO_CHECKPOINT
    if name == "custom":
        raise RkqatError("model=custom needs model.weights=PATH, a YOLOv8 detector's .pt or .onnx.")
    cached = cache_root() / "weights" / f"{name}.pt"
    try:
        download(f"{RELEASE}/{cached.name}", cached)
    except RkqatError as error:
        raise RkqatError(f"{error}, or give your own file with model.weights=PATH.") from error
    return cached
