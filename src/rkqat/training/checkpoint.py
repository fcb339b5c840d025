"""The run's checkpoint: tensors and plain data, replaced whole each time that it is saved."""

import pickle
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from rkqat.errors import DivergedError, RkqatError
from rkqat.tensor_files import save_tensors
from rkqat.training.signals import HeldSignals

FORMAT = 1
SAVE_EVERY_S = 300


class RunCheckpoint(Checkpoint):
    def __init__(self, path: Path, inputs: dict[str, str]) -> None:
        """`inputs` holds digests of what training depends on, by name."""
        self.path, self.inputs = path, inputs
        self.signals = HeldSignals()

    def read(self) -> dict[str, Any] | None:
        """What an earlier attempt saved, if it trained on the same inputs."""
        if not self.path.exists():
            return None
        stored = _load(self.path)
        for what, digest in self.inputs.items():
            if stored["inputs"].get(what) != digest:
                raise RkqatError(f"Cannot resume: the {what} changed after {self.path} was saved.")
        return stored

    def save_untrained(self, module: LightningModule) -> None:
        save_tensors({"state_dict": module.state_dict(), **self._header(0)}, self.path)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.saved_at = time.monotonic()
        self.signals.hold()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not pl_module.has_stepped:
            return  # a checkpoint holds no accumulated gradients
        due = bool(self.signals.held) or time.monotonic() - self.saved_at > SAVE_EVERY_S
        # Rank 0 decides both, as it alone receives signals and scores the holdout.
        due, trainer.should_stop = trainer.strategy.broadcast((due, trainer.should_stop))
        if due and not trainer.is_last_batch:
            self._save(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(self._header(trainer.current_epoch + trainer.is_last_batch))

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        if not all(values.isfinite().all() for values in module.state_dict().values()):
            raise DivergedError(f"The weights stopped being finite by step {trainer.global_step}.")
        sums = torch.stack([values.detach().sum() for values in module.parameters()])
        ends = [trainer.strategy.reduce(sums.clone(), reduce_op=end) for end in ("min", "max")]
        if not torch.equal(*ends):
            raise RkqatError(f"The ranks' weights or scales differ at step {trainer.global_step}.")
        # Every rank must call it, and rank 0 writes.
        trainer.save_checkpoint(self.path, weights_only=False)
        self.saved_at = time.monotonic()
        if self.signals.held:
            self.signals.release()
            self.signals.hold()  # whoever handled them wants training to go on

    def _header(self, epochs_done: int) -> dict[str, Any]:
        return {"format": FORMAT, "inputs": self.inputs, "epochs_done": epochs_done}


class WholeFiles(TorchCheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        save_tensors(checkpoint, Path(path))


def exported_state(path: Path) -> dict[str, Any]:
    """Of the network that a finished run kept."""
    stored = _load(path)
    if best := stored.get("callbacks", {}).get("Curves", {}).get("best"):
        return best["state"]
    return {key.removeprefix("network."): value for key, value in stored["state_dict"].items()}


def _load(path: Path) -> dict[str, Any]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise RkqatError(f"{path} is missing or damaged: {error}") from error
    if not isinstance(stored, dict) or "format" not in stored:
        raise RkqatError(f"{path} is not a checkpoint of rkqat's.")
    if stored["format"] != FORMAT:
        raise RkqatError(f"{path} has format {stored.get('format')}; update rkqat.")
    return stored
