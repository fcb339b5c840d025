"""Reports on copies of a real sweep, edited to make each case."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from rkqat.reporting.comparison import compare
from rkqat.reporting.report import write_report
from rkqat.reporting.runs import find_runs
from tests.support import results_of

HOSTILE = r"=1+1 <script>document.title='ran'</script> | $x_ & 100% \end"


@pytest.fixture
def add_run(sweep, tmp_path):
    def add(name, shift=0.0, **changes):
        """A copy of the sweep's first job, whose RKNN mAP is `shift` higher on every resample."""
        folder, results = tmp_path / name, results_of(sweep[0] / "0")
        shutil.copytree(sweep[0] / "0/details", folder / "details")
        shutil.copy(sweep[0] / "0/curves.json", folder)
        for key, value in changes.items():
            *parents, last = key.split("/")
            section = results
            for parent in parents:
                section = section[parent]
            section[last] = value
        details = json.loads((folder / "details/rknn.json").read_text())
        results["stages"]["rknn"]["map"] += shift
        details["resamples"]["map"] = [value + shift for value in details["resamples"]["map"]]
        details["classes"][0]["name"] = HOSTILE
        (folder / "details/rknn.json").write_text(json.dumps(details))
        (folder / "results.json").write_text(json.dumps(results))

    return add


def rows_of(report_folder):
    with (report_folder / "report.csv").open(newline="", encoding="utf-8") as file:
        return {row["Run"]: row for row in csv.DictReader(file)}


def written(folder):
    write_report([folder], folder / "report")
    return rows_of(folder / "report")


def test_a_sweep_ends_with_a_report_of_what_varied(sweep):
    folder = sweep[0]
    rows = rows_of(folder / "report")
    assert list(rows) == ["float", "toolkit PTQ", "qat.freeze_bn_at=0.8", "qat.freeze_bn_at=0.9"]
    row, stages = rows["qat.freeze_bn_at=0.9"], results_of(folder / "1")["stages"]
    expected = {
        "mAP": stages["rknn"]["map"],
        "Disagreement": stages["rknn"]["disagreement"],
        "mAP lost against float": stages["float"]["map"] - stages["rknn"]["map"],
        "mAP gained over PTQ": stages["rknn"]["map"] - stages["rknn_ptq"]["map"],
    }
    assert {key: float(row[key]) / 100 for key in expected} == pytest.approx(expected, abs=1e-6)
    low, value, high = (float(row[f"mAP gained over PTQ{end}"]) for end in (", low", "", ", high"))
    assert low < value < high
    assert (row["mAP gained over PTQ, verdict"] == "noise") == (low <= 0 <= high)
    assert "BN freezes" in (folder / "report/training-curves-1.svg").read_text()


def test_report_compares_training_with_calibration_and_names_a_worse_run(sweep, add_run, tmp_path):
    record = results_of(sweep[0] / "0")["training"]["holdout"]
    worse = record | {"verdict": "worse", "metric": "disagreement"}
    worse["change"] = {"disagreement": [0.05, 0.02, 0.08]}
    add_run("0", **{"training/holdout": worse})
    report, _ = write_report([tmp_path], tmp_path / "report")
    table = next(table for table in report.tables if table.title.startswith("What training added"))
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert row["Disagreement, before"].value == 100 * record["before"]["disagreement"]
    assert str(row["Disagreement, change"]) == "+5.00 [+2.00, +8.00] worse"
    assert any(note.startswith("0: Training made the model worse") for note in report.notes)
    assert sweep[1].stdout.count("its own calibration: on 4 holdout images") >= 2


def test_the_report_command(sweep, tmp_path):
    command = [Path(sys.executable).with_name("rkqat"), "report"]
    subprocess.run([*command, sweep[0], "--output", tmp_path / "out"], check=True)
    for name in ("report.md", "report.csv", "report.tex", "report.html"):
        assert (tmp_path / "out" / name).read_bytes() == (sweep[0] / "report" / name).read_bytes()
    empty = subprocess.run([*command, tmp_path / "out"], capture_output=True, text=True)
    assert (empty.returncode, "holds no run" in empty.stderr) == (1, True)


def test_seeds_are_pooled_and_a_repeated_seed_counts_once(add_run, tmp_path, sweep):
    add_run("a", shift=0.00, **{"config/seed": 0})
    add_run("b", shift=0.02, **{"config/seed": 1})
    add_run("c", shift=0.02, **{"config/seed": 1})
    row = written(tmp_path)["QAT"]
    assert row["Seeds"] == "2"
    base = results_of(sweep[0] / "0")["stages"]["rknn"]["map"]
    assert float(row["mAP"]) == pytest.approx(100 * base + 1, abs=1e-3)


def test_a_row_says_if_any_seed_kept_earlier_weights(add_run, tmp_path):
    enough = {"caveats/calibration": []}
    add_run("a", **enough)
    assert written(tmp_path)["QAT"]["Notes"] == ""
    add_run("b", **enough, **{"config/seed": 1, "training/kept_step": 7, "training/steps": 9})
    notes = {name: row["Notes"] for name, row in written(tmp_path).items()}
    assert notes == {"float": "", "toolkit PTQ": "", "QAT": "weights from step 7 of 9"}


def test_the_effect_of_an_axis_averages_its_matched_pairs(add_run, tmp_path):
    grid = {
        ("fixed", 3e-5): -0.01,
        ("learned", 3e-5): 0,
        ("learned", 1e-3): 0.02,
        ("fixed", 1e-3): -0.01,
    }
    for (scale, rate), shift in grid.items():
        add_run(f"{scale}{rate}", shift, **{"config/qat/scale": scale, "config/train/lr": rate})
    (comparison,) = compare(find_runs([tmp_path]))
    effects = {
        (e.key, e.value, e.base, len(e.pairs)): e.estimate("map").value for e in comparison.effects
    }
    expected = {
        ("qat.scale", "fixed", "learned", 2): -0.02,
        ("train.lr", "0.001", "3e-05", 2): 0.01,
    }
    assert effects == pytest.approx(expected)


def test_runs_scored_on_different_images_are_not_compared(add_run, tmp_path):
    add_run("a")
    add_run("b", 0.1, **{"config/qat/scale": "fixed", "inputs/scored images": "other"})
    report, _ = write_report([tmp_path], tmp_path / "report")
    assert [len(part.tables) for part in report.parts] == [2, 2]  # results and holdout
    assert "not compared" in report.notes[-1]


def test_runs_with_other_weights_at_the_same_path_are_not_pooled(add_run, tmp_path):
    add_run("a")
    add_run("b", **{"config/seed": 1, "inputs/weights": "other"})
    assert written(tmp_path)["weights=other"]["Seeds"] == "1"


def test_failed_and_damaged_runs_are_rows_with_their_reason(add_run, tmp_path):
    add_run("a")
    add_run("b", status="failed", error="The loss became nan.", **{"config/train/lr": 1})
    add_run("c", status="running")
    add_run("d")
    (tmp_path / "d/results.json").write_text("{")
    add_run("e")
    (tmp_path / "e/results.json").write_text('{"format": 1}')
    rows = written(tmp_path)
    assert "is damaged" in rows["e"]["Notes"]
    assert (rows["b: train.lr=1"]["Notes"], rows["b: train.lr=1"]["mAP"]) == (
        "The loss became nan.",
        "",
    )
    assert rows["c"]["Notes"] == "not finished"
    assert "Cannot read" in rows["d"]["Notes"]


def test_users_text_stays_text(add_run, tmp_path):
    add_run("a", **{"config/report/label": HOSTILE})
    assert f"'{HOSTILE}" in written(tmp_path)
    assert (
        r"\textbar{} \$x\_ \& 100\% \textbackslash{}end"
        in (tmp_path / "report/report.tex").read_text()
    )
    assert r"\</script\> \| \$x\_ \&" in (tmp_path / "report/report.md").read_text()


def test_the_page_in_a_browser(add_run, tmp_path, chromium):
    add_run("a", **{"config/report/label": HOSTILE})
    add_run("b", -0.5, **{"config/qat/scale": "fixed"})
    _, page = write_report([tmp_path], tmp_path / "report")
    probe = """<script>
    onload = () => document.body.dataset.seen = encodeURIComponent(JSON.stringify({
        title: document.title,
        drawn: [...document.images].filter(image => image.naturalWidth > 0).map(image => image.alt),
        fetched: performance.getEntriesByType("resource").length,
        cells: [...document.querySelectorAll("td")].map(cell => cell.textContent),
        worse: getComputedStyle(document.querySelector(".worse")).color,
        overflows: document.documentElement.scrollWidth > innerWidth}))</script>"""
    (alone := tmp_path / "alone.html").write_text(
        page.read_text() + probe
    )  # away from the SVG files
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1280,900"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        chromium,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'user'}",
    ]
    dom = subprocess.run(
        [*command, alone.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    seen = json.loads(unquote(re.search(r'data-seen="([^"]*)"', dom)[1]))
    assert seen["title"] == f"rkqat: {tmp_path.name}"
    assert seen["drawn"] == ["Effect of each axis", "Accuracy against cycles", "Training curves"]
    assert (seen["fetched"], seen["overflows"], seen["worse"]) == (0, False, "rgb(198, 40, 40)")
    # The run's label in the results and in the holdout table, and a class of each run.
    assert seen["cells"].count(HOSTILE) == 4
    assert "wet floor sign" in seen["cells"]
