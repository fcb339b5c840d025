import pytest

from tests.support import results_of, train_py


@pytest.mark.slow
def test_the_default_recipe_for_yolov8n_on_the_whole_slice(on_the_slice, tmp_path):
    finished = train_py(tmp_path, *on_the_slice, "hydra.run.dir=run")
    assert finished.returncode == 0, finished.stderr
    baseline, ptq, twin, rknn = results_of(tmp_path / "run")["stages"].values()
    assert baseline["map"] == pytest.approx(0.332, abs=0.002)
    assert ptq["map"] == pytest.approx(0.327, abs=0.003)
    assert rknn["map"] == pytest.approx(twin["map"], abs=0.004)
    assert rknn["map"] >= ptq["map"] - 0.003
    assert rknn["compiled"]["float_layers"] == rknn["compiled"]["cpu_layers"] == []
    assert rknn["compiled"]["cycles"] <= 1.02 * ptq["compiled"]["cycles"]
    assert rknn["compiled"]["memory_traffic_kb"] <= 1.02 * ptq["compiled"]["memory_traffic_kb"]
    assert rknn["disagreement"] <= 0.4 * ptq["disagreement"]  # 0.32, and one seed's noise


@pytest.mark.slow
def test_live_bn_keeps_the_accuracy_of_yolov8n(on_the_slice, tmp_path):
    overrides = "model.imgsz=320", "qat.freeze_bn_at=0.8", "hydra.run.dir=run"
    finished = train_py(tmp_path, *on_the_slice, *overrides)
    assert finished.returncode == 0, finished.stderr
    baseline, ptq, _, rknn = results_of(tmp_path / "run")["stages"].values()
    assert rknn["map"] >= baseline["map"] - 0.003
    assert rknn["disagreement"] <= 0.45 * ptq["disagreement"]
