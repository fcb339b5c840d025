"""What happens at which step. All of it follows from the step, so a resumed run needs no state."""

import math
from dataclasses import dataclass

from rkqat.config import QatConfig, TrainConfig


@dataclass(frozen=True)
class Schedule:
    train: TrainConfig
    qat: QatConfig
    images: int

    @property
    def steps_per_epoch(self) -> int:
        """A step is one update by the optimizer, after train.accumulate_batches batches."""
        return math.ceil(self.images / (self.train.batch_size * self.train.accumulate_batches))

    @property
    def steps(self) -> int:
        all_steps = self.steps_per_epoch * self.train.epochs
        return min(all_steps, self.train.max_steps or all_steps)

    @property
    def image_count(self) -> int:
        """The number of images that the whole run trains on, with repeats."""
        return self.images * self.steps // self.steps_per_epoch

    @property
    def mosaic_epochs(self) -> int:
        return self.train.count_mosaic_epochs(math.ceil(self.steps / self.steps_per_epoch))

    @property
    def freeze_bn_step(self) -> int | None:
        return self._step_at(self.qat.freeze_bn_at)

    @property
    def freeze_scale_step(self) -> int | None:
        return self._step_at(self.qat.scales_freeze_at)

    @property
    def holdout_steps(self) -> set[int]:
        """After how many steps the holdout is scored."""
        checks = self.train.holdout_checks
        return {round(self.steps * n / checks) for n in range(checks + 1)} if checks else set()

    def frozen_at(self, step: int) -> dict[str, bool]:
        starts = {"norms": self.freeze_bn_step, "scales": self.freeze_scale_step}
        return {what: start is not None and step >= start for what, start in starts.items()}

    def widening(self, step: int) -> float:
        """Falls geometrically from qat.widen to 1."""
        end = max(round(self.qat.narrow_until * self.steps), 1)
        return self.qat.widen ** max(1 - step / end, 0)

    def rate_factor(self, step: int) -> float:
        """Rises in a line to 1, then stays there or decays to 0."""
        warmup = round(self.train.warmup * self.steps)
        if step < warmup:
            return (step + 1) / warmup
        if self.train.decay == "constant":
            return 1.0
        done = (step - warmup) / max(self.steps - warmup, 1)
        return 1 - done if self.train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2

    def milestones(self) -> dict[str, int | None]:
        return {
            "steps": self.steps,
            "freeze_bn_step": self.freeze_bn_step,
            "freeze_scale_step": self.freeze_scale_step,
            "close_mosaic_step": min(self.mosaic_epochs * self.steps_per_epoch, self.steps),
        }

    def _step_at(self, fraction: float | None) -> int | None:
        return None if fraction is None else round(fraction * self.steps)
