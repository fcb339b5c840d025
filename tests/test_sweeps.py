import re
import shutil

import pytest

from rkqat.data.demo import demo_root
from rkqat.errors import RkqatError
from rkqat.pipeline import run_experiment
from tests.support import ROOT, SMALL, TINY, results_of, small_config, train_py

EXPERIMENTS = {
    "bn_freeze": (7, "qat.bn_reestimation=false"),
    "calibration_source": (2, "calibration.source=val"),
    "close_mosaic": (3, "train.close_mosaic=0"),
    "controls": (4, "control=float_training"),
    "export_route": (2, "export.route=requantize"),
    "head_precision": (2, r"qat.regions=\[backbone,neck\]"),
    "headline": (7, "control=mmse"),
    "learning_rate": (3, "train.lr=0.0003"),
    "overview": (9, "qat.freeze_bn_at=0.9"),
    "published_yolov8s": (7, "train.close_mosaic=0"),
    "scale_learnability": (3, "qat.scale=fixed"),
}
ONLY_TRAIN_DIFFERENTLY = [
    "bn_freeze", "calibration_source", "close_mosaic", "learning_rate", "scale_learnability",
]  # fmt: skip
REPEAT_OTHER_ARMS = ["headline", "overview"]
# beat_float is one run, and tests/training/test_teacher.py has it.
SHIPPED = sorted({path.stem for path in ROOT.glob("conf/experiment/*.yaml")} - {"beat_float"})


@pytest.mark.parametrize(
    ("name", "converts"),
    [
        (name, name not in ONLY_TRAIN_DIFFERENTLY)
        for name in SHIPPED
        if name not in REPEAT_OTHER_ARMS
    ]
    + [
        pytest.param(name, True, marks=pytest.mark.slow)
        for name in ONLY_TRAIN_DIFFERENTLY + REPEAT_OTHER_ARMS
    ],
)
def test_every_experiment_runs_at_demo_size(tmp_path, name, converts):
    jobs, effect = EXPERIMENTS[name]
    shrunk = ["model=demo", "data=demo", "train.epochs=2", "train.holdout_checks=1"]
    shrunk += [] if converts else ["run.stop_after=export"]
    finished = train_py(tmp_path, f"experiment={name}", *TINY, *shrunk)
    assert finished.returncode == 0, finished.stderr
    (folder,) = tmp_path.glob("multirun/*")
    assert len(list(folder.glob("*/model.rknn" if converts else "*/model.onnx"))) == jobs
    results, _, rest = (folder / "report/report.md").read_text().partition("Effect of each axis")
    where = "simulator" if converts else "PyTorch"
    assert sum(map(int, re.findall(rf"\| {where} \| (\d) \|", results))) >= jobs + 1
    assert f"| {effect} |" in rest
    if name == "published_yolov8s":
        measured = 100 * results_of(folder / "0")["stages"]["rknn"]["map"]
        assert f"| FP16 | mAP | 44.80 | {measured:.2f} |" in rest
        assert "| Calibrating on site images | mAP | 0.40 | not run |" in rest
        assert "| ms | 42.60 | not run |" in rest


@pytest.mark.parametrize(
    ("swept", "said"),
    [
        ("train.lr=1e-4,-1", "Job 1 (train.lr=-1): train.lr=-1"),
        ("qat.fp16_layers=[],[model.99]", "Job 1 (qat.fp16_layers=[model.99]): qat.fp16_layers"),
    ],
)
def test_every_config_is_checked_before_the_first_job(tmp_path, swept, said):
    finished = train_py(tmp_path, "-m", swept, *TINY)
    assert finished.returncode == 1
    assert "Job 0" not in finished.stderr
    assert said in finished.stderr
    assert not list(tmp_path.iterdir())


def test_a_key_that_makes_two_variants_equal_is_refused(tmp_path):
    finished = train_py(tmp_path, "experiment=head_precision", "qat.regions=[backbone]", *TINY)
    assert finished.returncode == 1
    assert "Job 1 (variant=head_fp16): It is the same as job 0" in finished.stderr


def test_a_failed_job_is_shown_at_once_and_stops_no_other(tmp_path):
    swept = "model.weights=missing.pt,null", "hydra.sweep.dir=sweep", "run.stop_after=export"
    finished = train_py(tmp_path, "-m", *swept, *TINY)
    assert finished.returncode == 1
    assert finished.stderr.index("missing.pt is not a file") < finished.stderr.index("float: mAP")
    assert [results_of(tmp_path / "sweep" / job)["status"] for job in "01"] == ["failed", "ok"]
    report = (tmp_path / "sweep/report/report.md").read_text()
    assert "is not a file" in next(line for line in report.splitlines() if "| failed |" in line)


def test_a_job_gives_the_same_result_alone_as_in_a_sweep(sweep, tmp_path):
    finished = train_py(tmp_path, "qat.freeze_bn_at=0.9", "hydra.run.dir=alone", *SMALL)
    assert finished.returncode == 0, finished.stderr
    for file in ("model.onnx", "detections/rknn.json", "curves.json"):
        assert (tmp_path / "alone" / file).read_bytes() == (sweep[0] / "1" / file).read_bytes()


def test_launching_again_skips_only_what_is_finished_and_unchanged(tmp_path):
    site, job = tmp_path / "site", tmp_path / "0"
    site.mkdir()
    first, second = sorted(demo_root().glob("train/*"))[:2]
    shutil.copyfile(first, site / "a.jpg")

    def launch(*overrides):
        """When the checkpoint and the ONNX file were written."""
        calibration = "calibration.source=folder", f"calibration.path={site}"
        config = small_config(*TINY, *calibration, "run.stop_after=export", *overrides)
        run_experiment(config, job, sweep=tmp_path)
        return [(job / name).stat().st_mtime_ns for name in ("checkpoint.ckpt", "model.onnx")]

    def set_aside():
        return len(list(tmp_path.glob(".replaced/0-*/checkpoint.ckpt")))

    written = launch()
    assert launch() == launch("run.workers=0") == written
    with pytest.raises(RkqatError, match="is not a file"):
        launch("model.weights=unmounted.pt")
    assert (results_of(job)["status"], set_aside()) == ("ok", 0)
    (job / "model.onnx").unlink()
    assert (launch()[0], set_aside()) == (written[0], 0)  # exported again, but not trained again
    shutil.copyfile(second, site / "a.jpg")
    assert (launch()[0] > written[0], set_aside()) == (True, 1)
    launch("seed=1")
    launch("seed=1", "train.lr=1e-5")
    assert (results_of(job)["config"]["train"]["lr"], set_aside()) == (1e-5, 3)
