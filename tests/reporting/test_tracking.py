"""Reads the files that W&B really writes when offline."""

import json
import runpy

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from rkqat.cli import config_from
from rkqat.config import flatten
from tests.support import ROOT, results_of, wandb_records, wandb_values


@pytest.fixture(scope="module")
def logged(sweep):
    """The first job's records, and its files folder."""
    return wandb_records(sweep[0] / "0"), next(sweep[0].glob("0/wandb/offline-run-*/files"))


def summary_of(records):
    return wandb_values(item for record in records for item in record.summary.update)


def history_of(records):
    return [wandb_values(record.history.item) for record in records if record.HasField("history")]


def test_a_sweep_is_one_group_with_a_run_for_each_job(sweep):
    folder, ids = sweep[0], set()
    for job, fraction in zip("01", (0.8, 0.9), strict=True):
        records = wandb_records(folder / job)
        run = next(record.run for record in records if record.HasField("run"))
        ids.add(run.run_id)
        assert run.run_group == folder.name
        assert wandb_values(run.config.update)["qat"]["freeze_bn_at"] == fraction
        stages, summary = results_of(folder / job)["stages"], summary_of(records)
        assert summary["rknn/map"] == stages["rknn"]["map"]
        assert summary["rknn/cycles"] == stages["rknn"]["compiled"]["cycles"]
        assert (
            summary["rknn/map_gained_over_ptq"] == stages["rknn"]["map"] - stages["rknn_ptq"]["map"]
        )
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    assert len(ids) == 2


def test_curves(logged):
    def steps(key):
        return [row["trainer/global_step"] for row in history_of(logged[0]) if key in row]

    assert steps("train/loss") == list(range(1, 11))
    assert steps("holdout/disagreement") == [0, 2, 3, 5, 7, 8, 10]


def test_the_stage_table_holds_numbers(logged, sweep):
    (path,) = logged[1].glob("media/table/*.json")
    table = json.loads(path.read_text())
    last = dict(zip(table["columns"], table["data"][-1], strict=True))
    assert last["Stage"] == "RKNN INT8"
    assert last["mAP"] == 100 * results_of(sweep[0] / "0")["stages"]["rknn"]["map"]


def test_sample_images_are_logged_when_asked_for(logged):
    assert len(list(logged[1].glob("media/images/*"))) == 2
    layers = [json.loads(path.read_text()) for path in logged[1].rglob("*.boxes2D.json")]
    assert len(layers) == 4
    assert all(layer["box_data"] for layer in layers)
    assert config_from().wandb.images == 0


def test_the_rknn_file_is_an_artifact(logged, sweep):
    (model,) = [record.artifact for record in logged[0] if record.artifact.type == "model"]
    (entry,) = model.manifest.contents
    assert (entry.path, entry.size) == ("model.rknn", (sweep[0] / "0/model.rknn").stat().st_size)


def test_the_sweep_definition_drives_train_py(logged):
    definition = yaml.safe_load((ROOT / "scripts/wandb_sweep.yaml").read_text())
    assert definition["metric"]["name"] in summary_of(logged[0])
    assert (ROOT / definition["program"]).is_file()
    assert definition["command"][-1] == "${args_no_hyphens}"
    last = {key: {"value": each["values"][-1]} for key, each in definition["parameters"].items()}
    qat = config_from(*create_sweep_command_args({"args": last})["args_no_hyphens"]).qat
    assert (qat.freeze_bn_at, qat.scale, qat.regions) == (None, "fixed", ["backbone", "neck"])


@pytest.mark.parametrize("group", ['Friday\'s "best"', "lr=1e-4 a<b", "走廊 and \\x"])
def test_the_dashboard_takes_any_name_for_a_group(group):
    workspace = runpy.run_path(str(ROOT / "scripts/make_dashboard.py"))["dashboard"](
        "t", "p", group
    )
    (condition,) = workspace._to_model().spec.section.run_sets[0].filters["filters"]
    assert condition["value"] == group


def test_the_dashboard_shows_only_keys_that_runs_log(logged):
    script = runpy.run_path(str(ROOT / "scripts/make_dashboard.py"))
    workspace = script["dashboard"]("team", "rkqat", "a-sweep")
    assert "a-sweep" in workspace._to_model().spec.model_dump_json()  # what save() would send
    shown = []
    for panel in (panel for section in workspace.sections for panel in section.panels):
        for field in ("metrics", "x", "y", "media_keys", "table_name"):
            value = getattr(panel, field, [])
            shown += value if isinstance(value, list) else [value]
    shown = {getattr(each, "name", each) for each in shown} | set(script["MEASURES"])
    history = {key.partition(".")[0] for row in history_of(logged[0]) for key in row}
    assert len(shown) > 10
    assert shown <= history | summary_of(logged[0]).keys()
    assert set(script["AXES"]) <= flatten(config_from().plain()).keys()
