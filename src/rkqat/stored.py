"""Opens a run's models again, for the commands that look at them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rkqat.config import BOOKKEEPING, PATHS, Config
from rkqat.errors import RkqatError
from rkqat.job import Job, load_job
from rkqat.overrides import resume_command
from rkqat.plan import Plan, load_plan
from rkqat.quant.network import Network
from rkqat.reporting.results import CHECKPOINT, read_results
from rkqat.resuming import resumed_config
from rkqat.training.checkpoint import exported_state
from rkqat.training.preparing import prepared_network


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    document: dict[str, Any]
    config: Config

    @property
    def converted(self) -> bool:
        return "rknn" in self.document["stages"]

    @property
    def onnx(self) -> Path:
        return self.folder / self.document["artifacts"]["onnx"]

    @cached_property
    def job(self) -> Job:
        job = load_job(self.config)
        for what, digest in self.document["inputs"].items():
            self._require(job.inputs[what] == digest, what)
        return job

    @cached_property
    def plan(self) -> Plan:
        """Needs no data, if the run recorded its model's own digest."""
        if "job" in vars(self) or "model" not in self.document:
            return self.job
        plan = load_plan(self.config)
        self._require(plan.source.digest == self.document["model"]["digest"], "weights")
        return plan

    @cached_property
    def twin(self) -> Network | None:
        if not self.plan.has_twin:
            return None
        network = prepared_network(self.plan)
        network.load_state_dict(exported_state(self.folder / CHECKPOINT))
        return network.requires_grad_(False)

    def _require(self, same: bool, what: str) -> None:
        if not same:
            raise RkqatError(f"The {what} are no longer those that {self.folder} was made with.")


def open_run(folder: Path, given: Mapping[str, Any]) -> StoredRun:
    """`given` holds dotted keys, such as the new paths of files that moved."""
    document = read_results(folder)
    if "onnx" not in document["artifacts"]:
        raise RkqatError(f"{folder} has no exported model yet. Finish it: {resume_command(folder)}")
    if refused := [key for key in given if not key.startswith(BOOKKEEPING + PATHS)]:
        raise RkqatError(f"{refused[0]} is part of how the run was made, so it cannot change here.")
    resuming = {**given, "train.resume": str(folder)}
    return StoredRun(folder, document, resumed_config(folder, resuming))
