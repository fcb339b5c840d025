"""Scoring a model as one stage of a run, in PyTorch or in the toolkit's simulator."""

import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rkqat.deploy import write_deploy_folder
from rkqat.evaluation.backends import Backend, float_backend, in_pytorch, in_simulator
from rkqat.evaluation.coco_scores import Record
from rkqat.evaluation.reconciliation import reconcile_images, summarise_images
from rkqat.evaluation.scores import estimate_disagreement, round_resamples
from rkqat.export.onnx_file import save_onnx, write_onnx
from rkqat.job import Job
from rkqat.memory import without_collecting
from rkqat.quant.network import FLOAT, Network
from rkqat.reporting.results import (
    DEPLOY,
    RECONCILIATION,
    Results,
    Stage,
    installed_versions,
    stage_files,
)
from rkqat.storage import cached_folder, digest, file_digest, read_json, replacing, write_json
from rkqat.toolkit.audit import audit_detections, audit_layers
from rkqat.toolkit.client import BuildSettings, Session, simulators_for, toolkit_session
from rkqat.toolkit.layers import Layer, summarise

log = logging.getLogger(__name__)
SCORING_VERSIONS = (
    "source",
    "torch",
    "opencv-python-headless",
    "pycocotools",
    "hotcoco",
    "onnxruntime",
)


@dataclass(frozen=True)
class Stages:
    job: Job
    results: Results

    def score_float(self) -> None:
        backend = float_backend(self.job.source)
        self._baseline("float", [], lambda folder: self.score("float", backend, folder))

    def score_teacher(self) -> None:
        if (teacher := self.job.teacher) is None:
            return
        where = float_backend(teacher.models[0][0]).where
        self._baseline(
            "teacher",
            [teacher.digest],
            lambda directory: self._score_detections(
                "teacher", self._teacher_detections, where, directory
            ),
        )

    def score_toolkit_ptq(self) -> None:
        job, rknn = self.job, self.job.config.rknn

        def convert(folder: Path) -> Stage:
            onnx, model = folder / "float.onnx", folder / "ptq.rknn"
            write_onnx(job.detector.network, job.network_head, onnx)
            with self.toolkit("rknn_ptq") as session:
                settings = BuildSettings(rknn.algorithm)
                layers = session.build(onnx, model, settings, job.calibration_images())
                stage = self.score("rknn_ptq", in_simulator(session, job.network_head), folder)
            onnx.unlink()
            return _converted(stage, model, layers, audit_layers(layers, ()))

        inputs = [job.inputs["calibration images"], self._versions["rknn-toolkit2"]]
        inputs += [rknn.target, rknn.algorithm, str(rknn.optimization_level)]
        self._baseline("rknn_ptq", inputs, convert)

    def score_trained(self, network: Network, checkpoint: Path) -> None:
        name = "fake_quant" if self.job.config.fake_quantizes else "float_trained"
        key, folder = self._key(file_digest(checkpoint)), self.results.folder
        stage = self.results.earlier_stage(name) or {}
        if stage.get("key") != key or not all((folder / f).exists() for f in stage_files(stage)):
            stage = self.score(name, in_pytorch(network, self.job.network_head), folder)
        self._add_stage(name, stage | {"key": key})

    def export(self, network: Network | None) -> Path:
        """Without a network, it is the user's own graph."""
        job, path = self.job, self.results.folder / "model.onnx"
        if network is None:
            assert job.source.exported is not None
            save_onnx(job.source.exported, path)
        else:
            network = network.with_placement(FLOAT) if job.toolkit_algorithm else network
            write_onnx(network, job.exported_head, path)
        self.results.add_artifact("onnx", path)
        return path

    def score_rknn(self, onnx: Path) -> None:
        job, folder = self.job, self.results.folder
        model, deploy = folder / "model.rknn", folder / DEPLOY
        with self.toolkit("rknn") as session:
            layers = session.build(onnx, model, job.build_settings, job.toolkit_images())
            simulator = in_simulator(session, job.exported_head)
            stage = self.score("rknn", simulator, folder)
            version = self._versions["rknn-toolkit2"]
            write_deploy_folder(deploy, job, model, simulator, self._float_detections, version)
        # In a graph that rkqat did not write, any layer may be one that the NPU lacks.
        # The single-output control keeps whatever placement the toolkit gives its decoding.
        is_audited = job.source.detector and job.config.control != "single_output"
        findings = audit_layers(layers, job.fp16_ops) if is_audited else []
        self.results.add_artifact("rknn", model)
        self.results.add_artifact("deploy", deploy)
        self._add_stage("rknn", _converted(stage, model, layers, findings))

    def toolkit(self, name: str) -> AbstractContextManager[Session]:
        simulators = simulators_for(len(self.job.splits.scored))
        toolkit_log = self.results.folder / f"logs/{name}.log"
        return toolkit_session(self.job.config.rknn, toolkit_log, simulators)

    @without_collecting()
    def score(self, name: str, backend: Backend, folder: Path) -> Stage:
        detections = self.job.evaluator.detect(backend, name)
        return self._score_detections(name, detections, backend.where, folder)

    def _score_detections(
        self, name: str, detections: list[Record], where: str, folder: Path
    ) -> Stage:
        reference = None if name == "float" else self._float_detections
        scores = self.job.evaluator.score(detections, reference)
        files = {kind: f"{kind}/{name}.json" for kind in ("detections", "details")}
        write_json(folder / files["detections"], detections)
        details = scores.details(self.job.class_names, self.job.config.report.confidence)
        write_json(folder / files["details"], details)
        summary = scores.summary()
        if name == "rknn":
            summary |= scores.labels.summary_by_pycocotools() | self._reconcile(detections, folder)
        if where == "simulator":
            summary["findings"] = audit_detections(detections, summary["disagreement"])
        return summary | {"measured_in": where} | files

    @without_collecting()
    def _add_stage(self, name: str, stage: Stage) -> None:
        """Adds the disagreement with the teacher, on which the cached baselines do not depend."""
        if self.job.teacher and name != "teacher":
            directory = self.results.folder
            detections = read_json(directory / stage["detections"])
            scores = self.job.evaluator.score_agreement(detections, self._teacher_detections)
            estimate = estimate_disagreement(scores)
            stage = stage | {"teacher_disagreement": estimate.value if estimate else None}
            if estimate:
                details = read_json(directory / stage["details"])
                details["resamples"]["teacher_disagreement"] = round_resamples(estimate.resamples)
                write_json(directory / stage["details"], details)
        self.results.add_stage(name, stage)

    def _reconcile(self, detections: list[Record], folder: Path) -> Stage:
        samples, confidence = self.job.splits.scored, self.job.config.report.confidence
        rows = reconcile_images(samples, self._float_detections, detections, confidence)
        write_json(folder / RECONCILIATION, rows, indent=1)
        return {"reconciliation": summarise_images(rows, confidence), "by_image": RECONCILIATION}

    def cached(self, name: str, inputs: list[str], measure: Callable[[Path], Stage]) -> Path:
        """A stage that does not depend on training is measured once, into the cache."""
        return cached_folder(
            f"baselines/{name}-{self._key(*inputs)}",
            lambda folder: write_json(folder / "stage.json", measure(folder)),
        )

    def _baseline(self, name: str, inputs: list[str], measure: Callable[[Path], Stage]) -> None:
        key, entry = self._key(*inputs), self.cached(name, inputs, measure)
        stage = read_json(entry / "stage.json")
        for file in stage_files(stage):
            with replacing(self.results.folder / file) as scratch:
                shutil.copyfile(entry / file, scratch)
        self._add_stage(name, stage | {"key": key})
        for finding in stage.get("findings", []):
            log.warning("%s: %s", name, finding)

    def _key(self, *inputs: str) -> str:
        """A digest of all that a stage's figures depend on."""
        job, versions = self.job, [installed_versions()[name] for name in SCORING_VERSIONS]
        scoring = job.inputs["scored images"], job.config.report.confidence, job.device.type
        return digest(job.inputs["weights"], scoring, versions, inputs)

    @property
    def _versions(self) -> dict[str, str]:
        return self.results.document["versions"]

    @cached_property
    def _teacher_detections(self) -> list[Record]:
        return list(self.job.detect_with_teacher(self.job.splits.scored))

    @cached_property
    def _float_detections(self) -> list[Record]:
        return read_json(self.results.folder / self.results.stages["float"]["detections"])


def _converted(stage: Stage, model: Path, layers: list[Layer], findings: list[str]) -> Stage:
    return stage | {
        "file": model.name,
        "size_bytes": model.stat().st_size,
        "compiled": summarise(layers),
        "findings": findings + stage["findings"],
    }
