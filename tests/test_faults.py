"""Runs that are killed, stopped, starved of disk or handed a damaged cache."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from rkqat import stages
from rkqat.data.demo import demo_root
from rkqat.detector.model import load_ultralytics_model
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError
from rkqat.reporting.report import write_report
from rkqat.resuming import only_user_of
from rkqat.storage import cache_root
from rkqat.toolkit import client
from rkqat.training import fit
from tests.support import ROOT, TINY, experiment, results_of, train_py

LONGER = [
    *TINY,
    "data.train_limit=24",
    "train.epochs=5",
    "qat.freeze_bn_at=0.8",
    "data.val_limit=7",
]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def processes_marked(mark):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("RKQAT_TEST_MARK") == mark
    ]


def test_a_run_that_is_stopped_at_every_stage_ends_as_an_unbroken_one(tmp_path):
    run, checkpoint = tmp_path / "a run", tmp_path / "a run/checkpoint.ckpt"

    def step():
        return torch.load(checkpoint, weights_only=True).get("global_step", 0)

    def stop(number, when, *arguments):
        """Ctrl-C and schedulers signal the whole group; a kill reaches the run's process alone."""
        command = [sys.executable, ROOT / "train.py", *(arguments or [f"train.resume={run}"])]
        marked = os.environ | {"RKQAT_TEST_MARK": str(run)}
        process = subprocess.Popen(command, cwd=tmp_path, env=marked, start_new_session=True)
        wait_for(lambda: process.poll() is not None or when())
        assert process.poll() is None
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        assert process.wait(60) != 0
        wait_for(lambda: not processes_marked(str(run)), 20)
        return results_of(run)["status"]

    def saved_again():
        before = checkpoint.stat().st_mtime_ns
        return lambda: checkpoint.stat().st_mtime_ns != before

    def building(log):
        return lambda: (run / log).exists() and b"RKNN" in (run / log).read_bytes().upper()

    start = [*LONGER, f"hydra.run.dir={run}", "run.workers=1", "wandb.mode=offline"]
    assert stop(signal.SIGKILL, building("logs/rknn_ptq.log"), *start) == "running"
    assert stop(signal.SIGKILL, lambda: checkpoint.exists() and step() > 0) == "running"
    for number in (signal.SIGTERM, signal.SIGINT):
        before = step()
        assert stop(number, saved_again()) == "interrupted"
        assert step() > before
    assert stop(signal.SIGTERM, building("logs/rknn.log")) == "interrupted"
    assert "Go on with: rkqat train 'train.resume=" in (run / "train.log").read_text()

    finished = train_py(tmp_path, f"train.resume={run}")
    assert finished.returncode == 0, finished.stderr
    experiment(tmp_path / "unbroken", *LONGER, "run.stop_after=export")
    for file in ("model.onnx", "curves.json"):
        assert (run / file).read_bytes() == (tmp_path / "unbroken" / file).read_bytes()
    assert not list(run.rglob(".unfinished-*"))


def test_after_a_crash_of_the_toolkit_only_the_conversion_is_repeated(tmp_path, monkeypatch):
    build, score, scored = client.Session.build, stages.Stages.score, []

    def crash(session, onnx, *rest):
        if onnx.name == "model.onnx":
            session.process.send_signal(signal.SIGSEGV)
        return build(session, onnx, *rest)

    with monkeypatch.context() as patch, pytest.raises(RkqatError, match="status -11"):
        patch.setattr(client.Session, "build", crash)
        experiment(tmp_path, *TINY)
    assert list(results_of(tmp_path)["artifacts"]) == ["checkpoint", "onnx"]

    monkeypatch.setattr(fit, "fit", lambda *_: pytest.fail("trained again"))
    monkeypatch.setattr(stages.Stages, "score", lambda *a: scored.append(a[1]) or score(*a))
    assert experiment(tmp_path, *TINY, f"train.resume={tmp_path}")["status"] == "ok"
    assert scored == ["rknn"]


def test_a_full_disk_is_named_and_costs_no_checkpoint(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000,) * 2)  # under one with an optimizer

    start = *TINY, "hydra.run.dir=run", "run.stop_after=export"
    finished = train_py(tmp_path, *start, preexec_fn=limit)
    assert (finished.returncode, "Traceback" in finished.stderr) == (1, False)
    assert "Cannot write" in results_of(tmp_path / "run")["error"]
    assert torch.load(tmp_path / "run/checkpoint.ckpt", weights_only=True)["epochs_done"] == 0
    assert not list(tmp_path.rglob(".unfinished-*"))


def test_damaged_cache_entries_are_made_again(tmp_path, monkeypatch):
    demo_root()
    monkeypatch.setenv(
        "RKQAT_CACHE", str(shutil.copytree(cache_root() / "demo", tmp_path / "cache/demo").parent)
    )
    quick = *TINY, "control=calibration", "run.stop_after=export"
    whole = experiment(tmp_path / "whole", *quick)
    (stage,), (state,) = (cache_root().glob(f"*/*/{name}") for name in ("stage.json", "state.pt"))
    stage.write_text(stage.read_text().replace('"map": 0.', '"map": 0.9'))
    state.write_bytes(state.read_bytes()[:1000])
    again = experiment(tmp_path / "again", *quick)
    for name, stage in whole["stages"].items():
        assert again["stages"][name]["map"] == stage["map"]


def test_a_float_model_that_detects_nothing_scores_zero(tmp_path):
    model, arguments = load_ultralytics_model(DEMO_CHECKPOINT)
    for branch in model.model[-1].cv3:
        branch[-1].bias.data -= 60
    torch.save({"model": model, "train_args": arguments}, weights := tmp_path / "blind.pt")
    results = experiment(tmp_path / "run", *TINY, f"model.weights={weights}")
    assert [(each["map"], each.get("disagreement")) for each in results["stages"].values()] == [
        (0, None)
    ] * 4
    assert write_report([tmp_path / "run"], tmp_path / "report")[1].exists()


def test_two_processes_never_work_in_one_run(tmp_path):
    with only_user_of(tmp_path), pytest.raises(RkqatError, match="Another process"):
        experiment(tmp_path, *TINY)
