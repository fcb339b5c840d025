"""When, and on which images, a run rebases and re-estimates BatchNorm's statistics."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from rkqat.data.samples import seeded_subset
from rkqat.job import Job
from rkqat.quant.batch_norm import rebase_batch_norm, reestimate_batch_norm
from rkqat.quant.network import FLOAT, Network
from rkqat.training.batches import create_epoch

IMAGE_COUNT, BATCH_SIZE = 100, 4


@dataclass(frozen=True)
class BnReestimation:
    job: Job

    @property
    def step(self) -> int:
        """The number of steps after which the statistics are re-estimated. 0 is never."""
        config, schedule = self.job.config, self.job.schedule
        if not (config.trains and config.qat.bn_reestimation):
            return 0
        return schedule.steps if schedule.freeze_bn_step is None else schedule.freeze_bn_step

    def rebase_statistics(self, network: Network) -> None:
        if self.step:
            rebase_batch_norm(network, self._load_batches())

    def reestimate_statistics(self, network: Network) -> None:
        reestimate_batch_norm(network, self._load_batches())

    def create_live_teacher(self) -> Network:
        """The float model, rebased, with live BatchNorm. It has the student's batch noise, so
        the distillation loss measures quantization error alone."""
        teacher = self.job.detector.network.with_placement(FLOAT).requires_grad_(False)
        self.rebase_statistics(teacher)
        return teacher.train()

    def _load_batches(self) -> Iterator[Tensor]:
        """The same images on every call, augmented as in the last step with live BatchNorm."""
        epoch_index = (self.step - 1) // self.job.schedule.steps_per_epoch
        epoch = replace(create_epoch(self.job, epoch_index), seed=0, number=0)
        indices = seeded_subset(range(len(epoch)), IMAGE_COUNT, seed=0)
        for batch in batched(indices, BATCH_SIZE, strict=False):
            yield torch.from_numpy(np.stack([epoch[index][0] for index in batch]))
