"""results.json: rewritten whole after each stage, and when the run fails."""

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rkqat.config import Config, recipe
from rkqat.errors import RkqatError
from rkqat.migrations import migrate_config
from rkqat.overrides import resume_command
from rkqat.storage import digest, file_digest, read_json, write_json

log = logging.getLogger(__name__)
RESULTS = "results.json"
CHECKPOINT = "checkpoint.ckpt"
CURVES = "curves.json"
RECONCILIATION = "reconciliation.json"
DEPLOY = "deploy"
ANALYSIS = "analysis/analysis.json"
LOG = "train.log"
OVERWRITTEN = (
    "model.onnx", "model.rknn", "ptq.rknn", CURVES, RECONCILIATION, DEPLOY, "detections",
    "details", "analysis", "report",
)  # fmt: skip
"""What a run replaces in its folder."""
WITH_PICTURES = (DEPLOY, "analysis", "predictions", "wandb")
FORMAT = 1
PACKAGES = (
    "rkqat", "torch", "ultralytics-opencv-headless", "pytorch-lightning", "onnx",
    "opencv-python-headless", "pycocotools", "hotcoco", "onnxruntime",
)  # fmt: skip
STAGES = ("float", "teacher", "rknn_ptq", "fake_quant", "float_trained", "rknn")
STAGE_FILES = ("detections", "details", "file", "by_image")
Stage = dict[str, Any]


class Results:
    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.stages: dict[str, Stage] = {}
        self.artifacts: dict[str, str] = {}
        self.document: dict[str, Any] = {
            "format": FORMAT,
            "status": "running",
            "config": config.plain(),
            "versions": installed_versions(),
            "stages": self.stages,
            "artifacts": self.artifacts,
        }
        self.earlier = read_results(folder) if (folder / RESULTS).exists() else None
        self.saved = False

    def begin(
        self, inputs: dict[str, str], versions: dict[str, str], **found: dict[str, Any]
    ) -> None:
        """Records what the checks found. A resumed run keeps the stages that still hold."""
        self.document.update(inputs=inputs, versions=versions, **found)
        if self.earlier and _what_is_measured(self.earlier) == _what_is_measured(self.document):
            self.stages.update(self.earlier["stages"])
            self.artifacts.update(self.earlier["artifacts"])
            self.document["versions"] = self.earlier["versions"] | versions
        self.save()

    def earlier_stage(self, name: str) -> Stage | None:
        """The stage as it was before the run was resumed."""
        return self.earlier["stages"].get(name) if self.earlier else None

    def add_stage(self, name: str, stage: Stage) -> None:
        self.stages[name] = stage
        if stage["map"] is not None:
            log.info("%s: mAP %.2f (%s)", name, 100 * stage["map"], stage["measured_in"])
        self.save()

    def add_artifact(self, name: str, path: Path) -> None:
        self.artifacts[name] = path.relative_to(self.folder).as_posix()
        self.save()

    def add_training(self, checkpoint: Path, training: dict[str, Any] | None) -> None:
        if training:
            write_json(self.folder / CURVES, training["curves"])
            self.document["training"] = training | {"curves": CURVES}
        self.add_artifact("checkpoint", checkpoint)

    def save(self) -> None:
        self.document["stages"] = {
            name: self.stages[name] for name in STAGES if name in self.stages
        }
        write_json(self.folder / RESULTS, self.document, indent=2)
        self.saved = True


def _what_is_measured(document: dict[str, Any]) -> list[Any]:
    return [recipe(document["config"]), document.get("inputs")]


def analysed_digest(document: dict[str, Any]) -> str:
    """Changes when a run is converted or scored again, which outdates its analysis."""
    return digest(document["stages"])


def stage_files(stage: Stage) -> list[str]:
    return [stage[key] for key in STAGE_FILES if key in stage]


def files_of(document: dict[str, Any]) -> list[str]:
    of_stages = [file for stage in document["stages"].values() for file in stage_files(stage)]
    return [*document["artifacts"].values(), *of_stages]


@contextmanager
def recording(folder: Path, config: Config, then: Callable[[Results], None]) -> Iterator[Results]:
    """Records a block that fails or is interrupted, and calls `then` either way."""
    results = Results(folder, config)
    if not results.earlier:
        results.save()
    try:
        yield results
    except Exception as error:
        reason = str(error) if isinstance(error, RkqatError | OSError) else repr(error)
        results.document.update(status="failed", error=reason)
        raise
    except BaseException:
        if results.document["status"] != "ok":
            results.document["status"] = "interrupted"
            log.info("Interrupted. Go on with: %s", resume_command(folder))
        raise
    finally:
        # A resume that is refused at its checks leaves the earlier record as it was.
        if results.saved:
            results.save()
            then(results)


def read_results(folder: Path) -> dict[str, Any]:
    path = folder / RESULTS
    if not path.exists():
        raise RkqatError(f"{folder} is not a run folder: it has no {RESULTS}.")
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise RkqatError(f"{path} is not in format {FORMAT}, the one this version of rkqat reads.")
    if missing := {"status", "config", "versions", "stages", "artifacts"} - document.keys():
        raise RkqatError(f"{path} is damaged: it has no {', '.join(sorted(missing))}.")
    try:
        migrate_config(document["config"])
    except KeyError as error:
        raise RkqatError(f"{path} is damaged: its config has no {error.args[0]}.") from error
    return document


@cache
def installed_versions() -> dict[str, str]:
    # The digest tells apart checkouts that share a version number.
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return {
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in PACKAGES},
        "source": digest([file_digest(path) for path in sources]),
    }
