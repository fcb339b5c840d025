"""Holds the activations of many batches within a fixed memory limit."""

from pathlib import Path

import torch
from torch import Tensor

from rkqat.tensor_files import save_tensors

MEMORY_LIMIT_BYTES = 1 << 30


class ActivationStore:
    """Tensors by name and batch index. Those beyond the memory limit go to `spill_directory`."""

    def __init__(self, spill_directory: Path) -> None:
        self.spill_directory = spill_directory
        self.entries: dict[str, dict[int, Tensor | Path]] = {}
        self.resident_bytes = 0
        self.file_count = 0

    def put_tensors(self, batch_index: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            # A view, such as one half of a split, would keep its whole base tensor.
            if tensor.untyped_storage().nbytes() > tensor.nbytes:
                tensor = tensor.clone()
            entries = self.entries.setdefault(name, {})
            if self.resident_bytes + tensor.nbytes <= MEMORY_LIMIT_BYTES:
                self.resident_bytes += tensor.nbytes
                entries[batch_index] = tensor
            else:
                self.file_count += 1
                entries[batch_index] = path = self.spill_directory / f"{self.file_count}.pt"
                save_tensors(tensor, path, durable=False)

    def get_tensor(self, batch_index: int, name: str) -> Tensor:
        entry = self.entries[name][batch_index]
        return torch.load(entry, weights_only=True) if isinstance(entry, Path) else entry

    def delete_tensor(self, batch_index: int, name: str) -> None:
        entry = self.entries[name].pop(batch_index)
        if isinstance(entry, Path):
            entry.unlink()
        else:
            self.resident_bytes -= entry.nbytes
