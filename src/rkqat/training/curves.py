"""Training curves, and what the holdout curve decides: early stopping and the exported weights."""

import copy
import logging
import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from rkqat.quant.clipping import measure_clipped_fractions
from rkqat.quant.network import Network
from rkqat.training.batches import Batch
from rkqat.training.ema import WeightEma
from rkqat.training.holdout import HoldoutScorer
from rkqat.training.module import QatModule

log = logging.getLogger(__name__)
MAX_LOSS_POINTS = 200
MONITORED_METRICS = {
    "holdout/map": 1,
    "holdout/teacher_disagreement": -1,
    "holdout/disagreement": -1,
}
"""In order of preference, with the sign that makes higher better."""


class Curves(Callback):
    """Its state is part of the checkpoint, so a resumed run has whole curves."""

    def __init__(self, module: QatModule, ema: WeightEma | None) -> None:
        self.module, self.ema, self.config = module, ema, module.job.config.train
        self.scorer = HoldoutScorer(module.job)
        self.points: list[dict[str, float]] = []
        self.recent: list[dict[str, float]] = []
        self.best: dict[str, Any] | None = None
        """The weights to export, if they are not the module's own after its last step."""
        self.comparison: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and 0 in self.module.schedule.holdout_steps:
            self._check_holdout(trainer, self._create_snapshot(0))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any
    ) -> None:
        step, schedule = trainer.global_step, self.module.schedule
        self.recent.append({name: float(value) for name, value in self.module.metrics.items()})
        if not self.module.has_stepped:
            return
        if step % max(schedule.steps // MAX_LOSS_POINTS, 1) == 0:
            self._record_training_means(trainer)
        if step in schedule.holdout_steps or step == schedule.steps:
            snapshot = self._create_snapshot(step)
            fractions = measure_clipped_fractions(snapshot, batch["img"])
            self._record(trainer, {f"clipped_fraction/{k}": v for k, v in fractions.items()})
            if step in schedule.holdout_steps:
                self._check_holdout(trainer, snapshot)
            if self.early_stop_step or step == schedule.steps:
                self._finish_training(trainer, snapshot)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("points", "best", "recent", "comparison")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({key: state_dict.get(key) for key in self.state_dict()})

    @property
    def early_stop_step(self) -> int | None:
        """The step at which train.early_stop_checks ended training, if it did."""
        limit, history = self.config.early_stop_checks, self._get_monitored_history()
        if not limit or not history:
            return None
        best_step = max(history, key=history.__getitem__)
        stale_steps = [step for step in history if best_step < step < self.module.schedule.steps]
        return stale_steps[-1] if len(stale_steps) >= limit else None

    def _create_snapshot(self, step: int) -> Network:
        """The network that would be exported after `step` steps."""
        module = self.module
        network = self.ema.network if self.ema else module.network
        network.widen(module.schedule.widening(step))
        if 0 < step <= module.bn_reestimation.step:
            network = copy.deepcopy(network)
            module.bn_reestimation.reestimate_statistics(network)
        return network

    def _check_holdout(self, trainer: Trainer, snapshot: Network) -> None:
        if not self.module.job.splits.holdout:
            return
        estimates = self.scorer.score_network(snapshot)
        self._record(trainer, {f"holdout/{name}": each.value for name, each in estimates.items()})
        history, step = self._get_monitored_history(), trainer.global_step
        is_best = step in history and history[step] == max(history.values())
        if self.config.keep == "best" and is_best:
            self._select_weights(snapshot, step)

    def _get_monitored_history(self) -> dict[int, float]:
        """The monitored metric by step, for the checks whose weights can be exported."""
        return {
            step: values[0]
            for point in self.points
            if (step := int(point["step"])) > 0 and self.module.schedule.widening(step) == 1
            if (values := [point[k] * sign for k, sign in MONITORED_METRICS.items() if k in point])
        }

    def _finish_training(self, trainer: Trainer, snapshot: Network) -> None:
        # This also applies train.max_steps. Lightning's `max_steps` breaks resuming between epochs.
        trainer.should_stop = True
        if self.early_stop_step:
            log.info(
                "Stopping early at step %d: %d holdout checks brought no improvement.",
                trainer.global_step,
                self.config.early_stop_checks,
            )
        if self.best is None and snapshot is not self.module.network:
            self._select_weights(snapshot, trainer.global_step)
        if self.module.job.splits.holdout:
            exported = copy.deepcopy(snapshot)
            if self.best:
                exported.load_state_dict(self.best["state"])
            self.comparison = self.scorer.compare_with_initial(exported)

    def _select_weights(self, snapshot: Network, step: int) -> None:
        self.best = {"step": step, "state": copy.deepcopy(snapshot.state_dict())}

    def _record_training_means(self, trainer: Trainer) -> None:
        values = defaultdict(list)
        for metrics in self.recent:
            for name, value in metrics.items():
                if math.isfinite(value):  # float16 gradients overflow in a step that is skipped
                    values[f"train/{name}"].append(value)
        self._record(trainer, {name: fmean(each) for name, each in values.items()})
        self.recent = []

    def _record(self, trainer: Trainer, values: dict[str, float]) -> None:
        if values:
            self.points.append({"step": trainer.global_step, **values})
            for logger in trainer.loggers:
                logger.log_metrics(values, trainer.global_step)
