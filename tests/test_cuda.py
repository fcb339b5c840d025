"""A GPU computes what a CPU does. None of these tests needs the toolkit."""

import math
import os
import signal

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from rkqat.analysis.analyze import analyze
from rkqat.evaluation.backends import in_pytorch
from rkqat.options import AnalyzeOptions
from rkqat.stored import open_run
from rkqat.training import replay
from rkqat.training.distillation import distillation_loss
from rkqat.training.preparing import calibrate_network, prepared_network
from tests.support import (
    changed,
    experiment,
    results_of,
    small_job,
    train_py,
    trained,
)
from tests.training.watching import watched

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CUDA = "run.device=cuda"


@torch.no_grad()
def loss_on_the_cpu(network, demo_job, pixels):
    teacher = demo_job.detector.network(pixels, logits=True)
    return distillation_loss(network.cpu().eval()(pixels, logits=True), teacher).item()


def test_float_outputs_are_the_cpus_to_float32s_precision(demo_job, pixels):
    on_cpu, on_gpu = (
        list(in_pytorch(job.detector.network, job.network_head).predict(pixels.numpy()))
        for job in (demo_job, small_job(CUDA))
    )
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["sensitivity", "mse", "minmax"])
def test_calibration_finds_the_cpus_scales(demo_job, pixels, method):
    scales, losses = [], []
    for device in ("cpu", "cuda"):
        job = small_job(f"run.device={device}", f"calibration.method={method}")
        calibrate_network(network := prepared_network(job), job)
        names = sorted(network.placement.adjustable)
        scales.append([network.quantizer(name).log_scale.item() for name in names])
        losses.append(loss_on_the_cpu(network, demo_job, pixels))
    assert np.median(np.abs(np.subtract(*scales))) < 0.01
    assert losses[1] == pytest.approx(losses[0], rel=0.3)


@pytest.mark.parametrize(
    "overrides",
    [
        "train.precision=auto",
        "train.precision=bfloat16",
        "train.precision=float32",
        "run.compile=true",
        "train.loss=both train.close_mosaic=1",
        "qat.scale=ema qat.freeze_bn_at=0.8",
        "qat.widen=2 train.optimizer=sgd train.lr=1e-3",
    ],
)
def test_every_step_of_a_short_run_moves_the_weights(tmp_path, overrides):
    """Loss scaling skips a step whose gradients overflow."""
    watch = watched(tmp_path, CUDA, *overrides.split())
    assert watch.network.device.type == "cuda"
    assert watch.moving_steps("conv.weight") == list(range(10))


@pytest.mark.parametrize(
    "overrides",
    [
        "run.compile=true",
        "qat.freeze_bn_at=0.4 qat.freeze_scale_at=0.7 train.loss=both",
        "qat.scale=ema train.loss=detection",
        "train.accumulate_batches=2 train.gradient_clip_norm=1 train.ema_decay=0.9",
        "model.imgsz=128 teacher.imgsz=256",
        "qat.widen=2 qat.narrow_until=0.4 data.train_limit=18",  # ends each epoch on a short batch
    ],
)
def test_replayed_steps_give_exactly_the_same_weights(tmp_path, monkeypatch, overrides):
    replays, replay_once = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay_once(g)))

    def state_and_replays(name):
        replays.clear()
        (folder := tmp_path / name).mkdir()
        return trained(folder, CUDA, *overrides.split()).state_dict(), len(replays)

    replayed, count = state_and_replays("replayed")
    monkeypatch.setattr(replay, "ROOM_IN_STEPS", math.inf)
    launched, none = state_and_replays("launched")
    assert count >= 6 and none == 0
    torch.testing.assert_close(replayed, launched, rtol=0, atol=0)


def test_a_run_stopped_on_a_gpu_goes_on_with_a_cpu_and_back(tmp_path):
    class StopAfterThree(Callback):
        def on_train_start(self, trainer, _):
            self.last = trainer.global_step + 2

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == self.last:
                signal.raise_signal(signal.SIGINT)

    for device in ("cuda", "cpu"):
        with pytest.raises(SystemExit):
            trained(tmp_path, f"run.device={device}", callbacks=[StopAfterThree()])
    saved = torch.load(tmp_path / "checkpoint.ckpt", weights_only=True)["state_dict"]
    watch = watched(tmp_path, CUDA)
    start = {f"network.{name}": values.cpu() for name, values in watch.states[0].items()}
    assert not any(changed(saved, start, ""))
    assert watch.moving_steps("conv.weight") == list(range(4))


def test_a_gpus_run_is_analysed_and_opens_on_a_machine_without_one(tmp_path):
    run = tmp_path / "run"
    on_gpu = experiment(run, "run.device=auto", "run.stop_after=export", "train.precision=float16")
    assert on_gpu["training"]["precision"] == "float16"
    analysis = analyze(open_run(run, {}), AnalyzeOptions(images=8))
    shares = [layer["weights_share"] + layer["output_share"] for layer in analysis["layers"]]
    assert sum(shares) == pytest.approx(1)

    exported = (run / "model.onnx").read_bytes()
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    finished = train_py(tmp_path, "train.resume=run", "run.stop_after=export", env=hidden)
    assert finished.returncode == 0, finished.stderr
    for stage, scores in results_of(run)["stages"].items():
        assert scores["map"] == pytest.approx(on_gpu["stages"][stage]["map"], abs=0.03)
    assert len((run / "model.onnx").read_bytes()) == len(exported)
