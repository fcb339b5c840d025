import signal
import sys

import pytest
import torch
from pytorch_lightning import Callback

from rkqat.errors import RkqatError
from rkqat.training import checkpoint
from rkqat.training.distillation import distillation_loss
from tests.support import changed, trained
from tests.training.watching import Watch, watched


def test_training_moves_every_weight_and_learned_scale(default):
    assert all(default.changed("conv.weight"))
    learned = 57 + 6 + 13 + 3  # SiLUs, adds, concats, boxes
    assert sum(default.changed("log_scale")) == learned - len(default.network.shared_from)
    assert default.moving_steps("log_scale") == list(range(10))
    assert default.moving_steps("running_mean") == []


@pytest.mark.parametrize(("fraction", "step"), [("0.8", 8), ("0.9", 9), ("null", 10)])
def test_bn_statistics_and_scales_move_until_the_freeze_step(tmp_path, fraction, step):
    watch = watched(tmp_path, f"qat.freeze_bn_at={fraction}", "qat.bn_reestimation=false")
    assert all(watch.changed("running_var"))
    assert watch.moving_steps("running_mean") == list(range(step))
    assert watch.moving_steps("log_scale") == list(range(step))
    assert watch.moving_steps("conv.weight") == list(range(10))


@pytest.mark.parametrize(("mode", "steps"), [("learned", 3), ("ema", 3), ("fixed", 0)])
def test_scale_modes(tmp_path, mode, steps):
    freeze = ["qat.freeze_scale_at=0.3"] if steps else []
    watch = watched(tmp_path, f"qat.scale={mode}", *freeze)
    assert watch.moving_steps("log_scale") == list(range(steps))
    assert any(watch.changed(".low")) == (mode == "ema")


def test_scoring_the_holdout_teaches_observers_and_bn_nothing(tmp_path):
    watch = Watch()
    overrides = "qat.scale=ema", "qat.freeze_bn_at=null", "qat.bn_reestimation=false"
    network = trained(tmp_path, *overrides, callbacks=[watch])
    assert not any(changed(watch.states[-1], network.state_dict(), ""))


def test_mosaic_closes_for_the_last_epochs(tmp_path, default):
    images = watched(tmp_path, "train.close_mosaic=1").images
    assert list(map(torch.equal, images, default.images, strict=True)) == [False] * 5 + [True] * 5


def test_the_learning_rate_scales_the_first_step(tmp_path, default):
    def first_move(watch, name):
        return (watch.states[1][name] - watch.states[0][name]).norm().item()

    faster = watched(tmp_path, "train.lr=3e-4")
    for name in ("convs.model/1.conv.weight", "convs.model/1.norm.bias"):
        assert first_move(faster, name) == pytest.approx(10 * first_move(default, name), rel=0.02)


def test_the_three_losses_train_differently(tmp_path, default):
    detection, both = (
        watched(tmp_path / loss, f"train.loss={loss}").states[-1] for loss in ("detection", "both")
    )
    for pair in [(detection, both), (detection, default.states[-1]), (both, default.states[-1])]:
        assert any(changed(*pair, "conv.weight"))


def test_distillation_is_zero_at_the_teacher_and_counts_boxes_and_scores(demo_job, pixels):
    teacher = demo_job.detector.network(pixels, logits=True)
    assert distillation_loss(teacher, teacher) == pytest.approx(0, abs=1e-6)
    for index in (0, 1):
        student = [each * 0.8 if i == index else each for i, each in enumerate(teacher)]
        assert distillation_loss(student, teacher) > 1e-3


def test_a_resumed_run_reaches_the_same_weights(tmp_path):
    class Crash(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                raise MemoryError

    overrides = ["qat.freeze_bn_at=0.8", "qat.bn_reestimation=false", "train.close_mosaic=0"]
    with pytest.raises(MemoryError):
        trained(tmp_path / "broken", *overrides, callbacks=[Crash()])
    resumed = watched(tmp_path / "broken", *overrides)
    unbroken = trained(tmp_path / "unbroken", *overrides)
    assert len(resumed.images) == 5
    broken, whole = (
        torch.load(tmp_path / name / "checkpoint.ckpt", weights_only=True)["callbacks"]["Curves"]
        for name in ("broken", "unbroken")
    )
    assert broken["points"] == whole["points"]
    assert not any(changed(resumed.states[-1], unbroken.state_dict(), ""))


@pytest.mark.parametrize(("stop", "saved"), [("signal", 3), ("signal", 7), ("timer", 7)])
def test_a_run_stopped_within_an_epoch_loses_no_step(tmp_path, monkeypatch, default, stop, saved):
    class Stop(Callback):
        def on_train_batch_start(self, trainer, *_):
            if stop == "signal" and trainer.global_step == saved - 1:
                signal.raise_signal(signal.SIGINT)
            if stop == "timer" and trainer.global_step == saved:
                sys.exit(1)

    monkeypatch.setattr(checkpoint, "SAVE_EVERY_S", 0 if stop == "timer" else 300)
    with pytest.raises(SystemExit):
        trained(tmp_path, callbacks=[Stop()])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = watched(tmp_path)
    assert len(resumed.images) == 10 - saved
    assert not any(changed(resumed.states[-1], default.states[-1], ""))


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    class Poison(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 6:
                module.network.convs["model/0"].conv.weight.data.fill_(float("nan"))

    with pytest.raises(RkqatError, match=r"nan at step 6.*checkpoint\.ckpt, from step 5"):
        trained(tmp_path, callbacks=[Poison()])
    assert torch.load(tmp_path / "checkpoint.ckpt", weights_only=True)["epochs_done"] == 1
