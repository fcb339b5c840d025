"""Writes tensors to files atomically."""

import io
from pathlib import Path

import torch

from rkqat.storage import replacing


def save_tensors(value: object, path: Path, durable: bool = True) -> None:
    """Serialize in memory first: torch reports a full disk as an error about file positions."""
    torch.save(value, content := io.BytesIO())
    with replacing(path, durable) as scratch:
        scratch.write_bytes(content.getbuffer())
