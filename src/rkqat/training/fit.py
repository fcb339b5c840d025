"""Calibrates and trains a job's network, or goes on from its checkpoint."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from rkqat.errors import DivergedError, RkqatError
from rkqat.job import Job
from rkqat.plan import check_precision
from rkqat.progress import progress_bar
from rkqat.quant.network import Network
from rkqat.training.checkpoint import RunCheckpoint, WholeFiles
from rkqat.training.curves import Curves
from rkqat.training.ema import WeightEma
from rkqat.training.module import QatModule
from rkqat.training.preparing import load_initial_network, prepared_network
from rkqat.training.ranks import Rank, other_ranks

log = logging.getLogger(__name__)
FIRST_LOSS_SCALE = 2.0**10
"""PyTorch starts at 2**16 and skips steps until the gradients fit, which a short run feels."""


def train_network(
    job: Job,
    checkpoint: RunCheckpoint,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
) -> tuple[Network, dict[str, Any] | None]:
    """The network to export and, unless it was only calibrated, a record of its training."""
    config, stored = job.config, checkpoint.read()
    module = QatModule(prepared_network(job) if stored else load_initial_network(job), job)
    if stored:
        module.load_state_dict(stored["state_dict"])
    else:
        module.bn_reestimation.rebase_statistics(module.network)
        checkpoint.save_untrained(module)
    if not config.trains:
        return module.network, None

    train, schedule = config.train, module.schedule
    ema = WeightEma(module, train.ema_decay, train.ema_warmup_steps) if train.ema_decay else None
    curves, precision = Curves(module, ema), str(train.precision)
    done = steps_done(stored or {})
    if stored and done:
        curves.load_state_dict(stored["callbacks"][curves.state_key])
        precision = stored.get("precision", precision)
        log.info("Resuming after %d of %d steps.", done, schedule.steps)
    if done < schedule.steps and not curves.early_stop_step:
        precision = job.precision
        own_callbacks = [_Progress(schedule.steps), *([ema] if ema else []), curves]
        _train_on_all_ranks(module, checkpoint, done > 0, loggers, [*own_callbacks, *callbacks])

    network = module.network.to(job.device).eval()
    network.widen(1)
    if curves.best:
        network.load_state_dict(curves.best["state"])
    if job.splits.holdout and not curves.comparison:  # a stored checkpoint may lack it
        curves.comparison = curves.scorer.compare_with_initial(network)
    last_step = curves.early_stop_step or schedule.steps
    return network, schedule.milestones() | {
        "early_stop_step": curves.early_stop_step,
        "kept_step": curves.best["step"] if curves.best else last_step,
        "precision": precision,
        "holdout": curves.comparison,
        "curves": curves.points,
    }


def _train_on_all_ranks(
    module: QatModule,
    checkpoint: RunCheckpoint,
    resumes: bool,
    loggers: Sequence[Logger],
    callbacks: Sequence[Callback],
) -> None:
    job, train = module.job, module.job.config.train
    check_precision(job.config)
    if train.max_steps and train.max_steps > module.schedule.steps:
        log.warning(
            "train.epochs=%d ends training after %d steps, before train.max_steps=%d.",
            train.epochs,
            module.schedule.steps,
            train.max_steps,
        )
    if job.teacher and not job.pseudo_labels:
        raise RkqatError("The teacher detects nothing in the training images.")
    log.info("Training in %s, %s fused kernels.", job.precision, "with" if job.fuses else "without")
    try:
        with other_ranks(job, checkpoint.path):
            fit(module, checkpoint, resumes, loggers, callbacks)
    except DivergedError as error:
        raise RkqatError(
            f"{error} The last good checkpoint is {checkpoint.path}, from step "
            f"{steps_done(checkpoint.read() or {})}. Try a lower train.lr or qat.scale_lr."
        ) from error


def steps_done(stored: dict[str, Any]) -> int:
    return stored.get("global_step", 0)


def fit(
    module: QatModule,
    checkpoint: RunCheckpoint,
    resumes: bool,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
    rank: int = 0,
) -> None:
    train, devices = module.job.config.train, module.job.config.run.devices
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        # Lightning's hints on workers and logging intervals do not apply to these choices.
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*")  # Lightning's own use of torch
        warnings.filterwarnings("ignore", "Grad strides")  # DDP's, about axes of length 1
        trainer = Trainer(
            accelerator=module.job.device.type,
            devices=devices,
            # Frozen and shared quantizers get no gradient.
            strategy=DDPStrategy(find_unused_parameters=True) if devices > 1 else "auto",
            use_distributed_sampler=False,
            max_epochs=train.epochs,
            accumulate_grad_batches=train.accumulate_batches,
            reload_dataloaders_every_n_epochs=1,
            logger=list(loggers),
            callbacks=[*callbacks, checkpoint],
            plugins=[Rank(rank), WholeFiles(), _precision(module.job)],
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            resume = checkpoint.path if resumes else None
            trainer.fit(module.train(), ckpt_path=resume, weights_only=True)
        finally:
            checkpoint.signals.release()


def _precision(job: Job) -> Precision:
    if job.precision == "float16":
        return MixedPrecision("16-mixed", "cuda", torch.GradScaler("cuda", FIRST_LOSS_SCALE))
    if job.precision == "bfloat16":
        return MixedPrecision("bf16-mixed", job.device.type)
    return Precision()


class _Progress(Callback):
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar = progress_bar("train", self.steps, "step")
        self.bar.update(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        loss = float(pl_module.metrics["loss"])
        self.bar.set_postfix(epoch=trainer.current_epoch, loss=loss, refresh=False)
        self.bar.update(int(pl_module.has_stepped))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
