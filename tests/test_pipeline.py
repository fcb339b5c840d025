"""Whole runs in this process, with the real toolkit."""

import dataclasses
import json
import shutil

import onnx
import pytest
import torch
from PIL import Image

from rkqat import pipeline, stages
from rkqat.data.demo import demo_root
from rkqat.detector.model import load_ultralytics_model
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError
from rkqat.evaluation.backends import in_onnx_runtime
from rkqat.reporting.report import write_report
from tests.support import experiment as run
from tests.support import results_of, small_job


def without_preactivation_quantizers(network):
    network.placement = dataclasses.replace(network.placement, declared=frozenset())


def with_scores_rounded_to_zero(network):
    for stride in (8, 16, 32):
        network.convs[f"model/22/cv3/{stride // 16}/2"].conv.bias.data -= 50


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_preactivation_quantizers, "FP16, not INT8.*model.0, model.1,"),
        (with_scores_rounded_to_zero, "blind"),
    ],
)
def test_a_failed_audit_fails_the_run_and_keeps_the_training(
    tmp_path, monkeypatch, damage, message
):
    export = stages.Stages.export

    def damaged_export(self, network):
        damage(network)
        return export(self, network)

    monkeypatch.setattr(stages.Stages, "export", damaged_export)
    with pytest.raises(RkqatError, match=message):
        run(tmp_path, "train.epochs=0")
    results = results_of(tmp_path)
    assert results["status"] == "failed"
    assert results["stages"]["rknn"]["findings"][0] in results["error"]
    assert results["stages"]["fake_quant"]["map"] > 0.7
    assert torch.load(tmp_path / results["artifacts"]["checkpoint"], weights_only=True)[
        "state_dict"
    ]


def test_a_run_that_is_worse_than_ptq_says_so(tmp_path, monkeypatch, capsys):
    export = stages.Stages.export

    def coarse_export(self, network):
        network.widen(12)
        return export(self, network)

    monkeypatch.setattr(stages.Stages, "export", coarse_export)
    run(tmp_path, "train.epochs=0")
    assert f"The better file is {tmp_path / 'ptq.rknn'}." in capsys.readouterr().out
    assert (tmp_path / "ptq.rknn").exists()
    assert "The better file is" in write_report([tmp_path], tmp_path / "report")[1].read_text()


def test_a_baseline_records_findings_without_failing(tmp_path, monkeypatch):
    findings = iter([["Injected."], []])
    monkeypatch.setattr(stages, "audit_layers", lambda *_: next(findings))
    results = run(tmp_path, "train.epochs=0", "data.val_limit=3")
    assert results["status"] == "ok"
    assert results["stages"]["rknn_ptq"]["findings"] == ["Injected."]


def test_the_toolkit_is_checked_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "train_network", lambda *_: pytest.fail("trained"))
    with pytest.raises(RkqatError, match="rk9999"):
        run(tmp_path, "rknn.target=rk9999")
    assert (results_of(tmp_path)["status"], results_of(tmp_path)["stages"]) == ("failed", {})


def test_images_without_labels_give_disagreement_alone(tmp_path):
    folder = ["data=folder", f"data.path={demo_root() / 'val'}"]
    stage = run(tmp_path, *folder, "run.stop_after=export")["stages"]["fake_quant"]
    assert (stage["map"], stage["images"]) == (None, 4)
    assert stage["disagreement"] < 0.2


def test_requantize_on_another_target_and_toolkit_version(tmp_path):
    overrides = "export.route=requantize", "rknn.target=rk3576", "rknn.version=2.5.0"
    results = run(tmp_path, *overrides, "model.imgsz=[192,256]")
    assert results["versions"]["rknn-toolkit2"] == "2.5.0"
    assert b"QuantizeLinear" not in (tmp_path / "model.onnx").read_bytes()
    assert results["stages"]["rknn"]["map"] > 0.7


def test_a_run_is_never_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("precious")
    with pytest.raises(RkqatError, match="already holds a run"):
        run(tmp_path)
    assert (tmp_path / "results.json").read_text() == "precious"


@pytest.mark.parametrize("name", ["model.onnx", "model.rknn", "deploy/README.md"])
def test_a_users_file_in_the_run_folder_is_never_overwritten(tmp_path, name):
    (own := tmp_path / name).parent.mkdir(exist_ok=True)
    own.write_text("precious")
    with pytest.raises(RkqatError, match=f"{name.split('/')[0]} would be overwritten"):
        run(tmp_path)
    assert own.read_text() == "precious"
    assert not (tmp_path / "results.json").exists()


def test_the_controls(tmp_path):
    calibration, fp16, floating = (
        run(tmp_path / name, f"control={name}", "train.loss=detection")
        for name in ("calibration", "fp16", "float_training")
    )
    run(tmp_path / "no epochs", "train.epochs=0", "run.stop_after=export")
    assert (
        len({(tmp_path / n / "model.onnx").read_bytes() for n in ("calibration", "no epochs")}) == 1
    )
    assert "training" not in calibration

    assert list(fp16["stages"]) == ["float", "rknn_ptq", "rknn"]
    assert len(fp16["stages"]["rknn"]["compiled"]["float_layers"]) == 95

    assert list(floating["stages"]) == ["float", "rknn_ptq", "float_trained", "rknn"]
    assert floating["training"]["steps"] == 10
    assert floating["stages"]["rknn"]["compiled"]["float_layers"] == []
    trained_onnx = (tmp_path / "float_training/model.onnx").read_bytes()
    assert b"QuantizeLinear" not in trained_onnx
    assert trained_onnx != (tmp_path / "fp16/model.onnx").read_bytes()


def test_single_output_control_has_normalized_boxes_and_unpadded_calibration_images(tmp_path):
    overrides = "control=single_output", "model.imgsz=[192,256]"
    results = run(tmp_path, *overrides, "run.stop_after=export")
    assert [output["role"] for output in results["model"]["outputs"]] == ["decoded_fractions"]
    job = small_job(*overrides)
    assert {image.shape for image in job.toolkit_images()} == {(240, 320, 3)}
    backend = in_onnx_runtime(onnx.load(tmp_path / "model.onnx"), job.exported_head)
    ((output,),) = backend.predict(job.letterboxed(job.splits.scored[:1]))
    assert 0.9 < output[:2].max() < 1.5
    scores = job.evaluator.score(job.evaluator.detect(backend, None), None).summary()
    assert scores["map"] == pytest.approx(results["stages"]["float"]["map"], abs=1e-3)


def test_calibrating_on_the_scored_images_is_flagged(tmp_path, capsys):
    overrides = "calibration.source=val", "calibration.images=300", "run.stop_after=export"
    results = run(tmp_path, "train.epochs=0", "calibration.method=minmax", *overrides)
    assert results["caveats"]["scored_images_in_calibration"] == 12
    assert "12 scored images were also used in calibration" in capsys.readouterr().out


def test_each_toolkit_algorithm_has_its_own_baseline_and_control(tmp_path):
    quick = "control=calibration", "calibration.images=1", "model.imgsz=128", "data.val_limit=2"
    found = set()
    for algorithm in ("normal", "kl_divergence", "mmse"):
        run(tmp_path / algorithm, *quick, f"rknn.algorithm={algorithm}")
        found.add((tmp_path / algorithm / "detections/rknn_ptq.json").read_bytes())
    assert len(found) == 3
    for algorithm in ("kl_divergence", "mmse"):
        run(folder := tmp_path / f"control {algorithm}", *quick, f"control={algorithm}")
        own, baseline = folder / "detections/rknn.json", "detections/rknn_ptq.json"
        assert own.read_bytes() == (tmp_path / algorithm / baseline).read_bytes()
        assert (folder / baseline).read_bytes() == (tmp_path / "normal" / baseline).read_bytes()


def test_changed_labels_images_or_weights_never_hit_a_stale_baseline(tmp_path):
    root = shutil.copytree(demo_root(), tmp_path / "data")
    weights = shutil.copyfile(DEMO_CHECKPOINT, tmp_path / "weights.pt")
    overrides = ["data=coco", f"data.root={root}", "data.train_split=train", "data.val_split=val"]
    overrides += [f"model.weights={weights}", "train.epochs=0", "run.stop_after=export"]
    scored = small_job(*overrides).splits.scored[0]
    maps = []

    def measure():
        maps.append(run(tmp_path / str(len(maps)), *overrides)["stages"]["float"]["map"])

    measure()
    labels = json.loads((path := root / "annotations/instances_val.json").read_text())
    next(each for each in labels["annotations"] if each["image_id"] == scored.id)["bbox"][0] += 9
    path.write_text(json.dumps(labels))
    measure()
    Image.new("RGB", (320, 240)).save(scored.path)
    measure()
    model, arguments = load_ultralytics_model(weights)
    model.model[1].bn.bias.data += 1
    torch.save({"model": model, "train_args": arguments}, weights)
    measure()
    assert len(set(maps)) == 4
