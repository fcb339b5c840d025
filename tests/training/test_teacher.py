import json
import shutil

import pytest
import torch

from rkqat.data.demo import demo_root
from rkqat.detector.loss import DetectionLoss
from rkqat.detector.model import load_ultralytics_model
from rkqat.detector.pseudo_label_loss import PseudoLabelLoss
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError
from rkqat.evaluation.evaluator import Evaluator
from rkqat.reporting.report import write_report
from rkqat.training.batches import create_epoch
from tests.support import experiment, small_job

SMALL_STUDENT = "model.imgsz=128", "teacher.imgsz=256"
CPU = torch.device("cpu")


def save_renamed_model(path, rename):
    model, arguments = load_ultralytics_model(DEMO_CHECKPOINT)
    model.names = dict(enumerate(rename(list(model.names.values()))))
    torch.save({"model": model, "train_args": arguments}, path)
    return f"teacher.weights={path}"


def test_a_teacher_improves_the_model_without_labels_and_is_not_called_worse(tmp_path, capsys):
    root = shutil.copytree(demo_root(), tmp_path / "data")
    labels = json.loads((path := root / "annotations/instances_train.json").read_text())
    path.write_text(json.dumps(labels | {"annotations": []}))
    data = "data=coco", f"data.root={root}", "data.train_split=train", "data.val_split=val"
    recipe = "experiment=beat_float", "teacher.name=null", "train.epochs=4", "data.train_limit=64"
    recipe += "train.lr=5e-3", "train.close_mosaic=all", "train.holdout_checks=0"
    results = experiment(tmp_path / "run", *data, *recipe, *SMALL_STUDENT, "data.val_limit=40")

    stages = results["stages"]
    assert stages["teacher"]["map"] > stages["rknn"]["map"] > stages["float"]["map"] + 0.01
    assert stages["rknn"]["teacher_disagreement"] < stages["float"]["teacher_disagreement"]
    assert stages["rknn"]["disagreement"] > stages["rknn_ptq"]["disagreement"] + 0.03
    assert "is worse than" not in capsys.readouterr().out
    table = write_report([tmp_path / "run"], tmp_path / "report")[0].tables[0]
    row = dict(zip(table.header, table.rows[-1], strict=True))
    assert row["Teacher disagreement against float"].value < 0
    assert row["Disagreement against PTQ"].value is None


def test_teacher_detections_are_cached_across_jobs(monkeypatch):
    expected = small_job(*SMALL_STUDENT).pseudo_labels
    monkeypatch.setattr(Evaluator, "detect", lambda *_: pytest.fail("detected again"))
    cached = small_job("model.imgsz=160", "teacher.imgsz=256", "seed=1").pseudo_labels
    assert expected
    torch.testing.assert_close(cached, expected)


def test_the_float_model_at_its_own_size_is_the_default_teacher():
    assert small_job("model.imgsz=128", "teacher.imgsz=128").teacher is None
    assert small_job(f"teacher.weights={DEMO_CHECKPOINT}").teacher is None


def test_classes_are_matched_by_name_and_missing_ones_fall_back_to_float(tmp_path):
    weights = save_renamed_model(tmp_path / "t.pt", lambda n: [n[1].upper(), "other", *n[2:]])
    job = small_job(weights)
    first, second = list(job.classes)[:2]
    (_, matched), (fallback, unmatched) = job.teacher.models
    assert (matched[second], unmatched, fallback) == (0, {first: 0}, job.source)


def test_an_unusable_teacher_is_refused(tmp_path):
    unrelated = save_renamed_model(tmp_path / "t.pt", lambda names: [f"x{n}" for n in names])
    for override, message in [
        (unrelated, "cannot be matched"),
        ("teacher.weights=missing.pt", r"teacher\.weights: .*missing\.pt is not a file"),
        ("teacher.imgsz=100", r"teacher\.imgsz must be a multiple"),
    ]:
        with pytest.raises(RkqatError, match=message):
            small_job(override)


def test_confident_pseudo_labels_give_the_detection_loss(demo_job):
    batch = next(iter(create_epoch(demo_job, 0).loader(4)))
    logits = demo_job.detector.network(batch["img"], logits=True)
    arguments = demo_job.detector, set(demo_job.classes.values()), CPU
    columns = [batch["batch_idx"], batch["cls"], torch.ones_like(batch["cls"]), batch["bboxes"]]
    rows, compute_loss = torch.column_stack(columns), PseudoLabelLoss(*arguments)
    expected = DetectionLoss(*arguments)(logits, batch)
    torch.testing.assert_close(compute_loss(logits, rows), expected)

    # A less confident duplicate of each box belongs to the same object.
    duplicates = rows * torch.tensor([1, 1, 0.5, 1, 1, 1, 1])
    merged = torch.stack([duplicates, rows], 1).flatten(0, 1)
    torch.testing.assert_close(compute_loss(logits, merged), expected)
    assert compute_loss(logits, duplicates) > expected
    assert compute_loss(logits, rows[:0]).isfinite()
