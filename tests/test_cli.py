"""train.py as users call it."""

import os

from tests.support import SMALL, results_of, train_py


def test_a_sweep_gives_two_runs_that_freeze_at_different_steps(sweep):
    folder, _ = sweep
    runs = [results_of(folder / job) for job in "01"]
    assert [run["training"]["freeze_bn_step"] for run in runs] == [8, 9]
    assert len({(folder / job / "model.rknn").read_bytes() for job in "01"}) == 2
    assert runs[0]["stages"]["rknn_ptq"] == runs[1]["stages"]["rknn_ptq"]
    assert not (folder / "1/logs/rknn_ptq.log").exists()  # the baseline was reused


def test_results_json(sweep):
    folder = sweep[0] / "0"
    results = results_of(folder)
    assert (results["format"], results["status"]) == (1, "ok")
    assert list(results["stages"]) == ["float", "rknn_ptq", "fake_quant", "rknn"]
    for name, stage in results["stages"].items():
        assert min(stage["map"], stage["map50"], stage["map_small"]) > 0.6
        assert stage["images"] == 12
        assert (folder / stage["detections"]).is_file()
        assert name == "float" or 0 <= stage["disagreement"] < 0.2
    for name in ("rknn_ptq", "rknn"):
        compiled = results["stages"][name]["compiled"]
        assert compiled["cycles"] > 0
        assert compiled["float_layers"] == compiled["cpu_layers"] == []
    assert all((folder / results["artifacts"][n]).is_file() for n in ("checkpoint", "onnx", "rknn"))


def test_a_run_ends_with_its_table_and_keeps_the_toolkit_quiet(sweep):
    folder, finished = sweep
    rknn = results_of(folder / "0")["stages"]["rknn"]
    row = next(line for line in finished.stdout.splitlines() if "RKNN INT8" in line)
    assert row.split()[2:4] == ["simulator", f"{100 * rknn['map']:.2f}"]
    assert "This is a demo" in finished.stdout
    assert str(folder / "0/model.rknn") in finished.stdout
    assert "RKNN:" not in finished.stdout + finished.stderr
    assert "RKNN:" in (folder / "0/logs/rknn.log").read_text()
    assert [path.name for path in folder.parents[1].iterdir()] == ["multirun"]


def test_stopping_at_export_needs_no_toolkit_and_resuming_converts(tmp_path):
    start = "hydra.run.dir=run", "run.stop_after=export", "rknn.python=/missing", "seed=3"
    assert train_py(tmp_path, *SMALL, *start).returncode == 0
    run = tmp_path / "run"
    assert list(results_of(run)["stages"]) == ["float", "fake_quant"]
    before = {name: (run / name).read_bytes() for name in ("checkpoint.ckpt", "results.json")}

    refusals = {"seed=4": "with seed=3", "seed=3": "/missing", "variant=requantize": "no effect"}
    for refused, cause in refusals.items():
        finished = train_py(tmp_path, "train.resume=run", refused)
        assert finished.returncode == 1
        assert cause in finished.stderr
        assert (run / "results.json").read_bytes() == before["results.json"]

    at_home = os.environ | {"HOME": str(tmp_path.parent)}
    resume = f"train.resume='~/{tmp_path.name}/run'"
    finished = train_py(tmp_path, resume, "rknn.python=null", env=at_home)
    assert finished.returncode == 0, finished.stderr
    assert results_of(run)["stages"]["rknn"]["images"] == 12
    assert (run / "checkpoint.ckpt").read_bytes() == before["checkpoint.ckpt"]
    assert list(tmp_path.iterdir()) == [run]
    assert "<details open>" in (run / "report/report.html").read_text()


def test_an_error_is_a_message_and_a_failed_status(tmp_path):
    finished = train_py(tmp_path, "model=custom", "hydra.run.dir=run")
    assert finished.returncode == 1
    assert finished.stderr.startswith("Error: model=custom needs model.weights")
    assert results_of(tmp_path / "run")["status"] == "failed"
