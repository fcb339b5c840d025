"""`rkqat analyze` on a model with a known weak spot."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch

from rkqat.analysis.analyze import analyze, unscored_samples
from rkqat.analysis.fp16 import Hybrids
from rkqat.analysis.sensitivity import detection_shifts
from rkqat.detector.model import load_ultralytics_model
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError
from rkqat.options import AnalyzeOptions
from rkqat.reporting.analysis_advice import analysis_advice
from rkqat.reporting.report import write_report
from rkqat.stored import open_run
from tests.support import calibrated, convert, results_of, rkqat, small_job, wandb_records


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """One channel of model.3 is huge, and read by nothing. Min-max ranges then drown the rest."""
    folder = tmp_path_factory.mktemp("analysis")
    model, arguments = load_ultralytics_model(DEMO_CHECKPOINT)
    model.model[3].bn.bias.data[0] = 1200
    model.model[4].cv1.conv.weight.data[:, 0] = 0
    torch.save({"model": model, "train_args": arguments}, folder / "spoilt.pt")
    overrides = [f"model.weights={folder / 'spoilt.pt'}", "data=demo", "data.val_limit=24"]
    overrides += ["calibration.images=8", "calibration.method=minmax"]
    convert(folder / "run", *overrides)
    finished = rkqat(folder, "analyze", "run", "budget=8", "images=16", "wandb.mode=offline")
    assert finished.returncode == 0, finished.stderr
    analysis = json.loads((folder / "run/analysis/analysis.json").read_text())
    return folder / "run", overrides, finished.stdout, analysis


def test_the_ladder_names_the_step_that_lost(spoilt):
    run, _, said, analysis = spoilt
    rungs = {rung["step"]: rung for rung in analysis["ladder"]}
    assert list(rungs) == ["float", "onnx", "rknn_fp16", "fake_quant", "rknn"]
    assert rungs["onnx"]["disagreement"] < 0.001
    assert rungs["rknn_fp16"]["disagreement"] < 0.02
    assert rungs["rknn"]["map"] == results_of(run)["stages"]["rknn"]["map"]
    assert rungs["fake_quant"]["disagreement_added"][1] > 0.05
    assert "Most is lost at fake-quant (PyTorch)" in said


def test_sensitivity_finds_what_cosine_hides(spoilt):
    layers = spoilt[3]["layers"]
    worst = max(layers, key=lambda layer: layer["output_share"])
    assert worst["layer"] == "model.3"
    assert worst["output_share"] > 0.7
    assert worst["qat"]["cosine"] > 0.9999
    assert sum(each["weights_share"] + each["output_share"] for each in layers) == pytest.approx(1)


def test_the_proposed_override_does_what_was_predicted(spoilt, tmp_path):
    _, overrides, said, analysis = spoilt
    (override,) = shlex.split(next(line for line in said.splitlines() if "fp16_layers=" in line))
    assert override == "qat.fp16_layers=[model.3,model.4.cv1]"
    proposal = next(each for each in analysis["hybrids"] if "proposed" in each)
    stage = convert(tmp_path, *overrides, override)["stages"]["rknn"]
    assert stage["compiled"]["float_layers"] == ["model.3", "model.4.cv1"]
    assert stage["compiled"]["cycles"] == proposal["cycles"] > analysis["hybrids"][0]["cycles"]
    assert stage["disagreement"] <= 0.08 < analysis["hybrids"][0]["predicted"]
    assert stage["disagreement"] == pytest.approx(proposal["measured"], abs=0.02)


def test_output_ranges_stand_beside_the_models_own_scales(spoilt):
    run, *_, analysis = spoilt
    manifest = json.loads((run / "deploy/manifest.json").read_text())
    for output, built in zip(analysis["outputs"], manifest["outputs"], strict=True):
        assert (output["name"], len(output["high"])) == (built["name"], built["shape"][1])
        assert output["scale"] == pytest.approx(built["scale"])
    coarse = [output | {"scale": 2.5} for output in analysis["outputs"]]
    assert "too coarse" in " ".join(analysis_advice(analysis | {"outputs": coarse}))
    assert "too coarse" not in " ".join(analysis_advice(analysis))


def test_it_reaches_the_report_and_wandb_until_the_run_changes(spoilt, tmp_path):
    run = shutil.copytree(spoilt[0], tmp_path / "run", symlinks=True)
    page = (run / "report/report.html").read_text()
    for part in (
        "Where accuracy went",
        "Outputs by channel",
        'alt="Layer by layer"',
        "model.4.cv1",
    ):
        assert part in page
    records = wandb_records(run / "analysis")
    logged = {item.nested_key[0] for record in records for item in record.history.item}
    assert {"analysis/Layers, in PyTorch", "analysis/Layer by layer"} <= logged

    results = results_of(run)
    results["stages"]["rknn"]["size_bytes"] += 1
    (run / "results.json").write_text(json.dumps(results))
    assert "Where accuracy went" not in write_report([run], tmp_path / "report")[1].read_text()


def test_claimed_cosine_similarities_are_filled_in(spoilt, tmp_path):
    run = shutil.copytree(spoilt[0], tmp_path / "run")
    claim = {"setting": "P3", "claimed": 0.9, "unit": "cosine", "label": "a", "layer": "model.5"}
    results = results_of(run)
    results["config"]["report"] |= {"label": "a", "claims": [claim, claim | {"stage": "rknn_ptq"}]}
    (run / "results.json").write_text(json.dumps(results))

    def get_measured_cells():
        return [row[-1] for row in write_report([run], tmp_path / "report")[0].tables[-1].rows]

    layer = next(entry for entry in spoilt[3]["layers"] if entry["layer"] == "model.5")
    expected = [layer["qat"]["cosine"], layer["ptq"]["cosine"]]
    assert [cell.value for cell in get_measured_cells()] == expected
    shutil.rmtree(run / "analysis")
    assert get_measured_cells() == ["not run: needs rkqat analyze on run"] * 2


def test_a_budget_out_of_reach_is_said(spoilt, tmp_path):
    run = open_run(shutil.copytree(spoilt[0], tmp_path / "run", symlinks=True), {})
    advice = analysis_advice(analyze(run, AnalyzeOptions(budget=0, images=2)))
    assert advice[-1].startswith("No set of FP16 layers should reach 0 points")


def test_other_weights_or_settings_are_refused(spoilt):
    with pytest.raises(RkqatError, match="weights are no longer"):
        analyze(open_run(spoilt[0], {"model.weights": DEMO_CHECKPOINT}), AnalyzeOptions())
    with pytest.raises(RkqatError, match="cannot change here"):
        open_run(spoilt[0], {"rknn.target": "rk3576"})


def test_layers_are_never_judged_on_scored_images():
    job = small_job("calibration.source=val")
    samples = unscored_samples(job, 1000)
    assert len(samples) > 24
    assert not {each.path for each in samples} & {each.path for each in job.splits.scored}


def test_predicted_shifts_follow_the_real_ones(demo_job, pixels):
    network, twin = demo_job.detector.network, calibrated(demo_job, pixels)
    images = list(demo_job.letterboxed(demo_job.splits.train))
    shifts = detection_shifts(network, twin, images * 3)
    hybrids, batch = Hybrids(demo_job.detector, twin, True), torch.from_numpy(np.stack(images))

    @torch.no_grad()
    def real_shift(convs):
        pairs = zip(network(batch)[1::2], hybrids.network(convs)(batch)[1::2], strict=True)
        return sum(float((a - b)[a > 0.1].square().sum()) for a, b in pairs)

    whole = hybrids.shift_left(frozenset(), shifts)
    convs = next(c for c in hybrids.path(shifts) if hybrids.shift_left(c, shifts) < whole / 3)
    assert len(convs) < 40
    assert 0.1 < real_shift(convs) / real_shift(frozenset()) < 0.6
