"""Faults are injected with a stand-in interpreter; nothing here needs a working conversion."""

import pytest

from rkqat.cli import config_from
from rkqat.errors import RkqatError
from rkqat.toolkit.audit import audit_detections, audit_layers
from rkqat.toolkit.client import BuildSettings, toolkit_session
from rkqat.toolkit.layers import Layer, read_layer_table


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 3", "status 3"),
        ("kill -SEGV $$", "status -11"),
        ("exec sleep 60", "no answer in 1 s"),
    ],
)
def test_a_toolkit_that_exits_crashes_or_hangs_is_an_error(tmp_path, script, message):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    config = config_from(f"rknn.python={python}", "rknn.timeout_s=1").rknn
    with (
        pytest.raises(RkqatError, match=rf"{message}.*toolkit\.log"),
        toolkit_session(config, tmp_path / "toolkit.log") as session,
    ):
        session.configure(BuildSettings())
    assert session.process.poll() is not None


def test_a_log_without_a_layer_table_does_not_pass_the_audit(tmp_path):
    (tmp_path / "toolkit.log").write_text("I rknn building done.\n")
    with pytest.raises(RkqatError, match="layer table"):
        read_layer_table(tmp_path / "toolkit.log")


def test_cpu_layers_are_findings_and_a_name_excuses_only_itself():
    layers = [
        Layer("images", "InputOperator", "INT8", "CPU", 0, 0),
        Layer("model.1", "Conv", "FLOAT16", "NPU", 0, 0),
        Layer("model.16", "Conv", "FLOAT16", "NPU", 0, 0),
        Layer("model.11.concat", "Concat", "INT8", "CPU", 0, 0),
    ]
    assert audit_layers(layers, {"model.1"}) == [
        "Layers compiled as FP16, not INT8 (1): model.16.",
        "Layers placed on the CPU (1): model.11.concat.",
    ]


@pytest.mark.parametrize(
    ("best", "disagreement", "blind"),
    [(0.9, 0.05, False), (0.9, 0.99, True), (0.02, 0.05, True), (0.0, None, False)],
)
def test_what_counts_as_blind(best, disagreement, blind):
    assert bool(audit_detections([{"score": best}], disagreement)) == blind
