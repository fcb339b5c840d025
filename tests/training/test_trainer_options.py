"""EMA, accumulation, clipping, step limits, early stopping and BatchNorm re-estimation."""

import copy
import math
import signal

import pytest
import torch
from pytorch_lightning import Callback

from rkqat.reporting.training_effect import describe_training_effect
from rkqat.training.checkpoint import RunCheckpoint, exported_state
from rkqat.training.ema import compute_ema_decay
from rkqat.training.fit import train_network
from tests.support import changed, small_job
from tests.training.watching import Watch

QUICK = "model.imgsz=128", "data.train_limit=12", "train.holdout_checks=0"
BIAS = "convs.model/1.norm.bias"


def run_training(directory, *overrides, callbacks=()):
    job = small_job(*QUICK, *overrides)
    checkpoint = RunCheckpoint(directory / "checkpoint.ckpt", job.training_inputs)
    network, record = train_network(job, checkpoint, callbacks=callbacks)
    return copy.deepcopy(network.state_dict()), record


def get_curve(record, key):
    return [point[key] for point in record["curves"] if key in point]


class CorruptWeights(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step > 0:
            module.network.convs["model/1"].norm.bias.data += 3


def test_max_steps_limits_the_run_and_its_schedules(tmp_path):
    overrides = "train.max_steps=4", "train.epochs=9", "train.close_mosaic=1", "train.warmup=0.5"
    _, record = run_training(
        tmp_path, *overrides, "train.decay=constant", "qat.freeze_scale_at=0.5"
    )
    assert get_curve(record, "train/lr") == pytest.approx([1.5e-5, 3e-5, 3e-5, 3e-5])
    assert [record[key] for key in ("steps", "freeze_scale_step", "close_mosaic_step")] == [4, 2, 3]
    assert get_curve(record, "clipped_fraction/model.1")
    assert torch.load(tmp_path / "checkpoint.ckpt", weights_only=True)["global_step"] == 4


def test_accumulation_averages_the_gradients_of_its_batches(tmp_path):
    gradients, step_gradients = [], []

    class RecordGradients(Callback):
        def on_train_start(self, trainer, module):
            self.bias = module.network.convs["model/1"].norm.bias

        def on_before_backward(self, trainer, module, loss):
            gradients.append(torch.autograd.grad(loss, self.bias, retain_graph=True)[0])

        def on_before_optimizer_step(self, *_):
            step_gradients.append(self.bias.grad.clone())

    overrides = "train.accumulate_batches=2", "train.epochs=1"
    _, record = run_training(tmp_path, *overrides, callbacks=[RecordGradients()])
    assert record["steps"] == 2
    torch.testing.assert_close(step_gradients, [gradients[0] + gradients[1], gradients[2]])


def test_clipping_limits_the_update_and_logs_the_unclipped_norm(tmp_path):
    overrides = "train.optimizer=sgd", "train.lr=0.1", "train.max_steps=1", "qat.scale=fixed"
    updates, norms = [], []
    for limit in ("null", "0.01"):
        watch, clipping = Watch(), f"train.gradient_clip_norm={limit}"
        _, record = run_training(tmp_path / limit, *overrides, clipping, callbacks=[watch])
        updates.append((watch.states[1][BIAS] - watch.states[0][BIAS]).norm().item())
        norms += get_curve(record, "train/gradient_norm")
    assert norms[0] == norms[1] > 0.01
    assert updates[1] / updates[0] == pytest.approx(0.01 / norms[0], rel=0.02)


def test_ema_exports_the_weighted_mean_of_all_steps(tmp_path):
    watch, overrides = Watch(), ("train.ema_decay=0.5", "train.epochs=1", "train.lr=1e-3")
    state, _ = run_training(tmp_path, *overrides, callbacks=[watch])
    for name in (BIAS, "quantizers.model/1.log_scale"):
        first, second, third = (each[name] for each in watch.states[1:])
        torch.testing.assert_close(state[name], (first + 2 * second + 4 * third) / 7)
    assert not any(changed(state, exported_state(tmp_path / "checkpoint.ckpt"), ""))


def test_ema_warmup_follows_ultralytics():
    assert compute_ema_decay(0.9999, 2000, 2000) == pytest.approx(0.9999 * (1 - 1 / math.e))


def test_resuming_with_every_option_reaches_the_same_weights(tmp_path):
    class InterruptWithinStep(Callback):
        def __init__(self, step):
            self.step = step

        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == self.step and index % 2 == 0:
                signal.raise_signal(signal.SIGINT)

    overrides = ["train.accumulate_batches=2", "train.ema_decay=0.9", "qat.freeze_bn_at=0.75"]
    overrides += ["train.gradient_clip_norm=1", "augment=ultralytics", "train.close_mosaic=1"]
    expected, expected_record = run_training(tmp_path / "whole", *overrides)
    for step in (0, 2):  # saved within the first epoch, and at the freeze step
        with pytest.raises(SystemExit):
            run_training(tmp_path, *overrides, callbacks=[InterruptWithinStep(step)])
    state, record = run_training(tmp_path, *overrides)
    assert not any(changed(expected, state, ""))
    assert record == expected_record


def test_early_stopping_ends_the_run_and_reports_the_damage(tmp_path):
    overrides = "train.holdout_checks=6", "train.early_stop_checks=2", "model.imgsz=256"
    state, record = run_training(tmp_path, *overrides, callbacks=[CorruptWeights()])
    assert (record["early_stop_step"], record["kept_step"], record["steps"]) == (3, 3, 6)
    assert (record["holdout"]["verdict"], record["holdout"]["metric"]) == ("worse", "disagreement")
    before, *_, after = get_curve(record, "holdout/map")
    assert (record["holdout"]["before"]["map"], record["holdout"]["after"]["map"]) == (
        before,
        after,
    )
    sentence = describe_training_effect({"training": record, "config": {"control": None}})
    assert sentence.startswith("Training made the model worse than its own calibration")
    resumed_state, resumed_record = run_training(tmp_path, *overrides)
    assert resumed_record == record
    assert not any(changed(state, resumed_state, ""))


@pytest.mark.parametrize("freeze", ["0.5", "null"])
def test_live_bn_uses_batch_statistics_and_leaves_none_of_their_noise(tmp_path, freeze):
    overrides = f"qat.freeze_bn_at={freeze}", "train.lr=1e-30", "qat.scale=fixed"
    output_means = []

    class WatchBatchNorm(Watch):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 0:
                module.network.convs["model/1"].norm.register_forward_hook(
                    lambda norm, _, output: output_means.append(output.mean((0, 2, 3)) - norm.bias)
                )

    watch = WatchBatchNorm()
    state, record = run_training(tmp_path, *overrides, callbacks=[watch])
    assert len(output_means) == (record["freeze_bn_step"] or record["steps"])
    assert torch.stack(output_means).abs().max() < 1e-4  # each batch is centred on its own mean
    assert all(changed(watch.states[0], watch.states[1], "running_mean"))
    assert not any(changed(watch.states[0], state, ("running_mean", "running_var")))
    assert not any(changed(state, exported_state(tmp_path / "checkpoint.ckpt"), ""))
    assert max(get_curve(record, "train/loss")) < 0.1  # the teacher has the same batch noise
