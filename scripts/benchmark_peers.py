"""The usual way: ultralytics' model with torch.ao's eager fake quantization, and pycocotools."""

import contextlib
import copy
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torch.ao import quantization as ao
from torch.ao.nn import qat

from rkqat.board.decode import Head
from rkqat.detector.model import load_ultralytics_model, logits_by_stride
from rkqat.detector.weights import locate_weights
from rkqat.evaluation.backends import Backend, Predictor
from rkqat.evaluation.coco_scores import Record, as_dataset, confident, labels_of
from rkqat.evaluation.evaluator import Evaluator
from rkqat.export.onnx_file import write_onnx
from rkqat.job import Job
from rkqat.toolkit.client import BuildSettings, toolkit_session
from rkqat.training.batches import Batch, create_epoch
from rkqat.training.distillation import distillation_loss

INT8 = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8}
QCONFIG = ao.QConfig(
    activation=ao.FusedMovingAvgObsFakeQuantize.with_args(
        observer=ao.MovingAverageMinMaxObserver, **INT8
    ),
    weight=ao.FusedMovingAvgObsFakeQuantize.with_args(
        observer=ao.MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, **INT8
    ),
)


def float_model(job: Job) -> Any:
    """BN is folded, which is the fastest way to keep it frozen."""
    weights = locate_weights(job.config.model.name, job.config.model.weights)
    model = load_ultralytics_model(weights)[0].fuse(verbose=False)
    return model.to(job.device, memory_format=torch.channels_last).train()


def with_torch_ao(job: Job) -> Any:
    """Quantizers on the weights, and after each SiLU, add, concat and box output."""

    def round_output(module: nn.Module) -> None:
        module.add_module("rounding", QCONFIG.activation())
        module.register_forward_hook(lambda module, _inputs, output: module.rounding(output))

    model = float_model(job)
    for module in list(model.modules()):
        kind = type(module).__name__
        for name, child in list(module.named_children()):
            if type(child) is nn.Conv2d and kind != "DFL":
                child.qconfig = QCONFIG  # type: ignore[assignment]
                setattr(module, name, qat.Conv2d.from_float(child))
        if kind in ("Conv", "Concat") or (kind == "Bottleneck" and module.add):
            round_output(module)
        elif kind in ("C2f", "SPPF"):
            module.cv2 = nn.Sequential(QCONFIG.activation(), module.cv2)
    for branch in model.model[-1].cv2:
        branch.append(QCONFIG.activation())
    return model.to(job.device)


def with_ultralytics_qat(job: Job) -> Any:
    from ultralytics.utils.torch_utils import prepare_qat

    images = map(torch.from_numpy, job.calibration_images())
    return prepare_qat(float_model(job), images, lambda image: _scaled(image[None], job.device))


class EagerTrainer:
    def __init__(self, job: Job, student: Any, mixed: bool = False) -> None:
        self.job, self.teacher, self.student = job, float_model(job), student.requires_grad_()
        self.optimizer = torch.optim.AdamW(student.parameters(), job.config.train.lr, fused=True)
        self.scaler = torch.GradScaler(job.device.type, enabled=mixed)

    def batches(self) -> Iterator[Batch]:
        job, train = self.job, self.job.config.train
        return chain.from_iterable(
            create_epoch(job, number).loader(
                train.batch_size, job.workers, job.device.type == "cuda"
            )
            for number in range(train.epochs)
        )

    # PyTorch's defaults, which rkqat gives up.
    @torch.backends.cudnn.flags(enabled=True, allow_tf32=True, deterministic=False)
    def train(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            images = _scaled(batch["img"], self.job.device)
            with torch.autocast(self.job.device.type, enabled=self.scaler.is_enabled()):
                with torch.no_grad():
                    targets = _logits(self.teacher, images)
                logits = _logits(self.student, images)
            self.scaler.scale(distillation_loss(logits, targets)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()


def plain_sweep(jobs: Sequence[Job], quantized_onnx: Path, folder: Path) -> None:
    """The baselines and calibration once, then each job. Each job converts `quantized_onnx`, a
    ready-made file of the same network, so the peer spends no time on exporting."""
    first = jobs[0]
    teacher, evaluator, holdout = float_model(first), first.evaluator, first.holdout
    reference = _scorer(evaluator, first.network_head, None)(_predictor(teacher))
    score = _scorer(evaluator, first.network_head, reference)
    held = holdout.detect(Backend(_predictor(teacher), first.network_head, "peer"), "holdout")
    check = _scorer(holdout, first.network_head, held)

    def convert_and_score(onnx: Path, settings: BuildSettings) -> None:
        with toolkit_session(first.config.rknn, folder / "log") as session:
            session.build(onnx, folder / "model.rknn", settings, first.calibration_images())
            score(session.simulate)

    write_onnx(first.detector.network, first.network_head, folder / "float.onnx")
    convert_and_score(folder / "float.onnx", BuildSettings("normal"))

    calibrated = with_torch_ao(first).apply(ao.disable_fake_quant)
    for _ in _predictor(calibrated)(first.calibration_images()):
        pass
    for job in jobs:
        student = copy.deepcopy(calibrated).apply(ao.enable_fake_quant)
        trainer = EagerTrainer(job, student)
        batches = trainer.batches()
        for start, end in pairwise([0, *sorted(job.schedule.holdout_steps)]):
            student.apply(ao.enable_observer)
            trainer.train(islice(batches, end - start))
            check(_predictor(student.apply(ao.disable_observer)))
        score(_predictor(student))
        convert_and_score(quantized_onnx, BuildSettings())


def score_with_pycocotools(
    evaluator: Evaluator, detections: list[Record], reference: list[Record] | None
) -> None:
    """mAP and, given the float model's detections, disagreement."""
    ids = [sample.id for sample in evaluator.samples]

    def indexed(records: list[Record]) -> COCO:
        coco = COCO()
        coco.dataset = as_dataset(records, ids, list(evaluator.classes))
        coco.createIndex()
        return coco

    truths = [labels_of(evaluator.samples), *([] if reference is None else [confident(reference)])]
    with contextlib.redirect_stdout(io.StringIO()):
        found = indexed(detections)
        for truth in truths:
            evaluation = COCOeval(indexed(truth), found, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()


def _scorer(
    evaluator: Evaluator, head: Head, reference: list[Record] | None
) -> Callable[[Predictor], list[Record]]:
    def score(predict: Predictor) -> list[Record]:
        detections = evaluator.detect(Backend(predict, head, "peer"), "score")
        score_with_pycocotools(evaluator, detections, reference)
        return detections

    return score


def _predictor(model: nn.Module) -> Predictor:
    @torch.no_grad()
    def predict(images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        device = next(model.parameters()).device
        for image in images:
            logits = _logits(model, _scaled(torch.from_numpy(image)[None], device))
            logits[1::2] = [scores.sigmoid() for scores in logits[1::2]]
            yield [each[0].cpu().numpy() for each in logits]

    return predict


def _scaled(pixels: Tensor, device: torch.device) -> Tensor:
    return pixels.to(device).permute(0, 3, 1, 2) / 255


def _logits(model: Any, images: Tensor) -> list[Tensor]:
    return [each.float() for each in logits_by_stride(model.model, images)]
