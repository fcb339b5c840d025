"""`rkqat predict`, on a trained run."""

import json
import shutil

import pytest
from PIL import Image

from rkqat.errors import RkqatError
from rkqat.options import PredictOptions, split_options
from rkqat.predict import predict
from rkqat.stored import open_run
from tests.support import rkqat


@pytest.fixture
def run(sweep, tmp_path):
    return shutil.copytree(sweep[0] / "0", tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))


def stored_scores(run, stage, sample):
    detections = json.loads((run / f"detections/{stage}.json").read_text())
    return [d["score"] for d in detections if d["image_id"] == sample.id and d["score"] >= 0.25]


def test_it_draws_and_lists_what_the_run_scored(run, demo_job, tmp_path):
    samples, names = demo_job.splits.scored[:2], ["a=b/走廊.JPG", "c d/走廊.JPG"]
    for sample, name in zip(samples, names, strict=True):
        (tmp_path / name).parent.mkdir()
        shutil.copyfile(sample.path, tmp_path / name)
    finished = rkqat(tmp_path, "predict", "run", "a=b", names[1])
    assert finished.returncode == 0, finished.stderr
    document = json.loads((run / "predictions/1/predictions.json").read_text())
    assert document["measured_in"] == {"float": "PyTorch", "int8": "simulator"}
    for sample, entry in zip(samples, document["images"], strict=True):
        assert [each["score"] for each in entry["int8"]] == stored_scores(run, "rknn", sample) != []
        in_float = [each["score"] for each in entry["float"]]
        assert in_float == pytest.approx(stored_scores(run, "float", sample), abs=1e-4)
        assert Image.open(run / "predictions/1" / entry["drawing"]).size == (640, 240)


@pytest.mark.parametrize(("backend", "where"), [("pytorch", "PyTorch"), ("onnx", "ONNX Runtime")])
def test_the_other_backends_run_the_twin(run, demo_job, backend, where):
    sample = demo_job.splits.scored[0]
    document, _ = predict(open_run(run, {}), [sample.path], PredictOptions(backend=backend))
    assert set(document["measured_in"].values()) == {where}
    scores = [each["score"] for each in document["images"][0]["int8"]]
    assert scores == pytest.approx(stored_scores(run, "fake_quant", sample), abs=0.03)
    assert [255 * each for each in scores] == pytest.approx([round(255 * s) for s in scores], 1e-4)


def test_it_overwrites_nothing_and_names_bad_input(run, demo_job, tmp_path):
    image = demo_job.splits.scored[0].path
    with pytest.raises(RkqatError, match="not an empty folder"):
        predict(open_run(run, {}), [image], PredictOptions(output=image.parent))
    (bad := tmp_path / "bad.jpg").write_text("no image")
    with pytest.raises(RkqatError, match=r"bad\.jpg is not a readable image"):
        predict(open_run(run, {}), [image, bad], PredictOptions())
    with pytest.raises(RkqatError, match=r"backend=npu: .*'simulator'"):
        split_options(PredictOptions, ["backend=npu"])
