"""Runs that released versions stored. Never remake them.

format-1.zip is from commit b32e006. live-bn-0d5685a.zip has live BatchNorm and mosaic.
"""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from onnx.numpy_helper import to_array

from rkqat.cli import config_from
from rkqat.errors import RkqatError
from rkqat.options import PredictOptions
from rkqat.pipeline import run_experiment
from rkqat.predict import predict
from rkqat.reporting.report import write_report
from rkqat.storage import write_json
from rkqat.stored import open_run
from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.fit import train_network
from tests.support import results_of

MOVED = {"model.weights": "tiny.pt", "data.path": "data.yaml"}


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda p: p.stem
)
def unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def resume(run):
    moved = [f"{key}={value}" for key, value in MOVED.items()]
    run_experiment(config_from(f"train.resume={run}", "data=yolo", *moved), Path(run))
    return results_of(Path(run))


def test_they_are_reported():
    write_report([Path("finished"), Path("interrupted")], Path("report"))
    with Path("report/report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    stored = results_of(Path("finished"))["stages"]
    expected = [100 * stored[name]["map"] for name in ("float", "rknn_ptq", "rknn")]
    assert [float(row["mAP"]) for row in rows[:3]] == pytest.approx(expected, abs=0.01)
    assert "interrupted" in rows[3].values()


def test_a_finished_one_gives_its_own_detections_again():
    options = PredictOptions(backend="simulator")
    document, _ = predict(open_run(Path("finished"), MOVED), [Path("images/val")], options)
    stored = json.loads(Path("finished/detections/rknn.json").read_text())
    scores = [box["score"] for image in document["images"] for box in image["int8"]]
    assert scores == pytest.approx([each["score"] for each in stored if each["score"] >= 0.25])
    assert len(scores) == 4


def test_a_finished_one_exports_the_same_model_again():
    def values():
        return {
            each.name: to_array(each).copy()
            for each in onnx.load("finished/model.onnx").graph.initializer
        }

    before = values()
    assert "deploy" in resume("finished")["artifacts"]
    torch.testing.assert_close(values(), before)


def test_an_interrupted_one_goes_on(caplog):
    caplog.set_level("INFO")
    resumed, finished = resume("interrupted"), results_of(Path("finished"))
    assert "Resuming after 2 of 4 steps." in caplog.messages
    assert resumed["stages"]["rknn"]["map"] == pytest.approx(
        finished["stages"]["rknn"]["map"], abs=0.05
    )
    curves = [
        json.loads(Path(run, "curves.json").read_text()) for run in ("interrupted", "finished")
    ]
    for key in ("train/loss", "holdout/map"):
        steps = [[point["step"] for point in curve if key in point] for curve in curves]
        assert steps[0] == steps[1]
    # The same images, augmented in the same way, with BatchNorm in the same mode.
    losses = [[point["train/loss"] for point in c if "train/loss" in point] for c in curves]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert resumed["training"]["holdout"]["images"] == 2


def test_a_changed_added_key_is_refused():
    run = open_run(Path("finished"), MOVED)
    train = run.config.train.model_copy(update={"gradient_clip_norm": 1.0})
    job = dataclasses.replace(run.job, config=run.config.model_copy(update={"train": train}))
    with pytest.raises(RkqatError, match="the settings changed"):
        RunCheckpoint(Path("interrupted/checkpoint.ckpt"), job.training_inputs).read()


def test_a_later_format_is_refused_by_its_number():
    checkpoint = torch.load("interrupted/checkpoint.ckpt", weights_only=True)
    torch.save(checkpoint | {"format": 99}, "interrupted/checkpoint.ckpt")
    with pytest.raises(RkqatError, match="has format 99"):
        resume("interrupted")


def test_one_that_a_gpu_trained_in_float16_opens_on_a_cpu_but_trains_no_further(tmp_path):
    document = results_of(Path("finished"))
    document["config"]["train"]["precision"] = "float16"
    write_json(Path("finished/results.json"), document)
    run = open_run(Path("finished"), MOVED | {"run.device": "cpu"})
    assert run.twin.placement.int8_ops
    with pytest.raises(RkqatError, match="needs a GPU"):
        train_network(run.job, RunCheckpoint(tmp_path / "new.ckpt", {}))
