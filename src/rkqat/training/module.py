"""The LightningModule: one quantized network, trained against labels, a teacher or both."""

from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from rkqat.detector.loss import DetectionLoss
from rkqat.detector.pseudo_label_loss import PseudoLabelLoss
from rkqat.errors import DivergedError
from rkqat.hardware import has_bfloat16_cores
from rkqat.job import Job
from rkqat.quant.graph import Op
from rkqat.quant.network import Network
from rkqat.training.batches import Batch, Share, create_epoch
from rkqat.training.bn_reestimation import BnReestimation
from rkqat.training.distillation import distillation_loss
from rkqat.training.gradients import measure_and_clip_gradients
from rkqat.training.optimizer import make_optimizer
from rkqat.training.replay import Replay

IMAGES_FOR_MEANS = 8


class QatModule(LightningModule):
    def __init__(self, network: Network, job: Job) -> None:
        super().__init__()
        self.network = network
        self.job = job
        self.schedule = job.schedule
        self.bn_reestimation = BnReestimation(job)
        self.replay: Replay | None = None
        self.metrics: dict[str, Tensor | float] = {}
        """Of the current batch, with the gradient norms if it ends a step."""
        self.has_stepped = False
        """Whether the current batch ended a step, and did not only accumulate gradients."""

    def setup(self, stage: str) -> None:
        job = self.job
        means = _input_means(job) if job.precision == "bfloat16" else {}
        for op, values in means.items():
            self.network.conv(op).input_means = values
        if self._distils_logits:
            teacher = job.detector.network.for_inference()
            for op, values in means.items():
                teacher.conv(op).settle_in_bfloat16(values)
            # Held by its method, which keeps it out of the state dict and of train().
            self.teach = self.teach_live = teacher.forward
            if self.bn_reestimation.step:
                self.teach_live = self.bn_reestimation.create_live_teacher().forward

    def on_train_start(self) -> None:
        # Ranks talk to each other in the middle of a step.
        if self.device.type == "cuda" and self.job.config.run.devices == 1:
            self.replay = Replay(self)

    def on_train_end(self) -> None:
        if self.replay:
            self.replay.release()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["precision"] = self.job.precision

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.network, self.job.config.train, self.job.config.qat)
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule.rate_factor)
        return [optimizer], [{"scheduler": rates, "interval": "step"}]

    def train_dataloader(self) -> DataLoader:
        """Called for each epoch. Closing mosaic here also works with workers and after a resume."""
        job, train = self.job, self.job.config.train
        number, done = divmod(self.global_step, self.schedule.steps_per_epoch)
        share = Share(done * train.accumulate_batches, self.global_rank, job.config.run.devices)
        pinned = job.device.type == "cuda"
        return create_epoch(job, number).loader(train.batch_size, job.workers, pinned, share)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Lightning never calls train() itself, and scoring leaves the network in eval mode.
        if not self.network.training:
            self.network.train()
        self.has_stepped = False
        self.network.freeze(**self.schedule.frozen_at(self.global_step))
        self.network.widen(self.schedule.widening(self.global_step))
        self.reestimate_bn_if_due(self.network, batch_idx)

    def reestimate_bn_if_due(self, network: Network, batch_index: int) -> None:
        """Before the first batch with frozen BatchNorm. Every rank computes the same statistics."""
        starts_step = batch_index % self.job.config.train.accumulate_batches == 0
        if starts_step and 0 < self.global_step == self.bn_reestimation.step:
            network.widen(self.schedule.widening(self.global_step))
            self.bn_reestimation.reestimate_statistics(network)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        terms = self._loss_terms(batch)
        loss = torch.stack(list(terms.values())).sum()
        # Averaged over the ranks, so that all of them stop if one must.
        means = self.trainer.strategy.reduce(torch.stack([loss, *terms.values()]).detach())
        if not means[0].isfinite():
            raise DivergedError(f"The loss became {means[0].item()} at step {self.global_step}.")
        rate = self.job.config.train.lr * self.schedule.rate_factor(self.global_step)
        self.metrics = {"loss": means[0], "lr": rate} | dict(zip(terms, means[1:], strict=True))
        return self.metrics | {"loss": loss}

    def on_after_backward(self) -> None:
        if self.replay and self.job.config.train.accumulate_batches > 1:
            self.replay.copy_gradients()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        loss_scale = self.trainer.scaler.get_scale() if self.trainer.scaler else 1
        max_norm = self.job.config.train.gradient_clip_norm
        self.metrics |= measure_and_clip_gradients(self.network, max_norm, loss_scale)
        self.has_stepped = True

    def forward(self, pixels: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The part of a step that reads no boxes, so that its shapes are fixed: the logits if
        a loss on boxes needs them, and the other loss terms."""
        train = self.job.config.train
        logits = self.network(pixels, logits=True, fused=self.job.fuses)
        if not self._distils_logits:
            return logits, {}
        # Autocast's bfloat16 would bias the targets.
        mixed = torch.autocast(self.device.type, enabled=self.job.precision == "float16")
        with torch.no_grad(), mixed:
            is_frozen = self.schedule.frozen_at(self.global_step)["norms"]
            teacher = (self.teach if is_frozen else self.teach_live)(pixels, logits=True)
        terms = {"distill_loss": distillation_loss(logits, teacher) * train.distill_weight}
        return logits if train.loss == "both" else [], terms

    @property
    def _distils_logits(self) -> bool:
        """Whether the float model is the teacher. Any other teacher supplies pseudo-labels."""
        return self.job.config.train.loss != "detection" and self.job.teacher is None

    def _loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        step, schedule, train = self.global_step, self.schedule, self.job.config.train
        mode = *schedule.frozen_at(step).values(), schedule.widening(step)
        logits, terms = self.replay(batch["img"], mode) if self.replay else self(batch["img"])
        with torch.autocast(self.device.type, enabled=False):
            if self.job.teacher:
                distill_loss = self._pseudo_label_loss(logits, batch["pseudo_labels"])
                terms = {"distill_loss": distill_loss * train.distill_weight}
            if train.loss != "distill":
                terms = {"detection_loss": self._detection_loss(logits, batch)} | terms
        return terms

    @cached_property
    def _detection_loss(self) -> DetectionLoss:
        return DetectionLoss(self.job.detector, set(self.job.classes.values()), self.device)

    @cached_property
    def _pseudo_label_loss(self) -> PseudoLabelLoss:
        return PseudoLabelLoss(self.job.detector, set(self.job.classes.values()), self.device)


def _input_means(job: Job) -> dict[Op, Tensor]:
    if not has_bfloat16_cores(job.device):
        return {}
    images = np.stack(list(islice(job.calibration_images(), IMAGES_FOR_MEANS)))
    return job.detector.network.input_means(torch.from_numpy(images))
