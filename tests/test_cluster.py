"""Sweeps through submitit's local executor, and one job in two CPU processes."""

import subprocess
import sys

import psutil
import pytest
import torch
from pytorch_lightning import Callback

from rkqat.cli import config_from
from rkqat.errors import RkqatError
from tests.support import ROOT, TINY, changed, results_of, trained
from tests.training.watching import watched


def test_two_sweeps_at_once_share_their_baselines(tmp_path):
    """One goes through submitit and has a job that fails. The other's jobs train in two ranks."""
    shared = [sys.executable, ROOT / "train.py", "-m", *TINY, "data.val_limit=5"]
    sweeps = {
        "slurm": ["hydra/launcher=submitit_local", "model.weights=null,missing.pt"],
        "ranks": ["run.devices=2", "seed=0,1", "wandb.mode=offline"],
    }
    processes = [
        subprocess.Popen([*shared, f"hydra.sweep.dir={name}", *own], cwd=tmp_path)
        for name, own in sweeps.items()
    ]
    assert [process.wait() for process in processes] == [1, 0]

    jobs = [results_of(tmp_path / name / job) for name in sweeps for job in "01"]
    assert [job["status"] for job in jobs] == ["ok", "failed", "ok", "ok"]
    assert jobs[0]["stages"]["rknn_ptq"] == jobs[2]["stages"]["rknn_ptq"]
    assert len(list(tmp_path.glob("*/*/logs/rknn_ptq.log"))) == 1
    assert "missing.pt is not a file" in (tmp_path / "slurm/report/report.md").read_text()
    for job in tmp_path.glob("ranks/[01]"):
        assert (job / "logs/rank1.log").exists()
        assert len(list(job.glob("wandb/offline-run-*"))) == 1
        assert (job / "train.log").read_text().count("rknn: mAP") == 1
    assert len(list(tmp_path.rglob("results.json"))) == 4


def test_ranks_share_each_batch_and_agree_on_the_scales(tmp_path):
    overrides = "qat.scale=ema", "data.train_limit=9", "train.holdout_checks=0"
    alone = watched(tmp_path / "alone", *overrides)
    shared = watched(tmp_path / "shared", *overrides, "run.devices=2")
    for whole, own in zip(alone.images, shared.images, strict=True):
        assert torch.equal(own, whole[::2])
    # After one step, the moving averages have seen the extremes of the other rank's images too.
    scales = [name for name in alone.states[1] if name.endswith("log_scale")]
    for name in scales:
        torch.testing.assert_close(shared.states[1][name], alone.states[1][name], rtol=0, atol=2e-4)
    assert not torch.distributed.is_initialized()


def test_ranks_reestimate_bn_accumulate_and_stop_early_together(tmp_path):
    """With a learning rate near 0, no holdout check improves and re-estimation cancels rebasing."""
    overrides = ["qat.freeze_bn_at=0.2", "train.lr=1e-30", "qat.scale=fixed", "model.imgsz=128"]
    overrides += ["train.accumulate_batches=2", "train.early_stop_checks=2", "run.devices=2"]
    watch = watched(tmp_path, *overrides)
    assert len(watch.images) == 5  # three of six steps
    assert all(changed(watch.states[0], watch.states[1], "running_mean"))
    torch.testing.assert_close(
        watch.network.state_dict()["convs.model/1.norm.running_var"],
        watch.states[0]["convs.model/1.norm.running_var"],
        rtol=1e-3,
        atol=0,
    )


@pytest.mark.parametrize("fault", ["differ", "Rank 1 ended with status -9"])
def test_a_rank_that_drifts_or_dies_stops_the_run(tmp_path, fault):
    def others():
        children = psutil.Process().children()
        return [each for each in children if "rkqat.training.other_rank" in each.cmdline()]

    class Fault(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if fault == "differ":
                module.network.quantizer("model.1").log_scale.data += 0.01
            else:
                others()[0].kill()

    with pytest.raises(RkqatError, match=fault):
        trained(tmp_path, "run.devices=2", "data.train_limit=4", callbacks=[Fault()])
    assert others() == []


def test_a_batch_that_the_devices_cannot_share_is_refused():
    with pytest.raises(RkqatError, match=r"multiple of run\.devices=3"):
        config_from("run.devices=3")
