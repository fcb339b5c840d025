"""The twin against the real toolkit's simulator."""

import dataclasses
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch

from rkqat.errors import RkqatError
from rkqat.export.onnx_file import write_onnx
from rkqat.quant.graph import Graph
from rkqat.quant.network import Network
from rkqat.quant.placement import place
from rkqat.rules import conversion_differences
from rkqat.toolkit.audit import audit_layers
from rkqat.toolkit.client import BuildSettings, toolkit_session
from rkqat.toolkit.layers import summarise
from rkqat.training.preparing import prepared_network
from tests.support import calibrate_on, calibrated, calibration_pixels, small_job, trained


def convert(network, job, folder, pixels=()):
    write_onnx(network, job.network_head, folder / "model.onnx")
    with toolkit_session(job.config.rknn, folder / "toolkit.log") as session:
        layers = session.build(folder / "model.onnx", folder / "model.rknn", BuildSettings())
        outputs = list(session.simulate(image.numpy() for image in pixels))
    return layers, [torch.from_numpy(np.stack(each)) for each in zip(*outputs, strict=True)]


def steps_off_grid(values, network, name):
    steps = values / network.quantizer(name).grid().scale
    return (steps - steps.round()).abs().max()


def share_equal_in_the_first_convolution(job, folder):
    pixels, whole = calibration_pixels(job), prepared_network(job)
    first = whole.graph.ops[0]
    graph = Graph((first,), first.outputs)
    placement = place(graph, [first.name])
    network = Network(graph, {first.name: whole.conv(first)}, placement, whole.scheme)
    calibrate_on(network, pixels, "mse")
    with patch("rkqat.export.onnx_file.arrange"):  # one convolution has no head to lay out
        _, (simulated,) = convert(network, job, folder, pixels)
    grid = network.quantizer(first.name).grid()
    assert grid.steps(simulated).unique().numel() > 100
    return (grid.steps(network(pixels)[0]) == grid.steps(simulated)).float().mean()


@pytest.mark.parametrize(
    "scheme", ["seed=0", "qat.activations=symmetric", "qat.weights=per_tensor"]
)
def test_one_quantized_convolution_equals_the_simulators(on_the_slice, tmp_path, scheme):
    job = small_job(*on_the_slice, "model.imgsz=320", scheme)
    assert share_equal_in_the_first_convolution(job, tmp_path) >= 0.999
    assert conversion_differences(job.config) == []


@pytest.mark.parametrize("override", ["rknn.optimization_level=2", "rknn.target=rv1126b"])
def test_a_build_that_rounds_elsewhere_is_marked(tmp_path, override):
    job = small_job(override)
    assert share_equal_in_the_first_convolution(job, tmp_path) < 0.95
    assert conversion_differences(job.config) == ["it also rounds before each activation"]


def test_single_layers_compile_as_fp16(pixels, tmp_path):
    job = small_job("qat.fp16_layers=[model.1,model.9,'model.22.cv3.*.2']")
    layers, _ = convert(calibrated(job, pixels), job, tmp_path)
    pools = [f"m.maxpool{number}" for number in ("", 2, 3)]
    assert set(summarise(layers)["float_layers"]) == {
        "model.1",
        *(f"model.9.{name}" for name in ("cv1", *pools, "concat", "cv2")),
        *(f"model.22.cv3.{level}.2" for level in range(3)),
    }
    assert audit_layers(layers, job.fp16_ops) == []


def test_adds_that_training_does_not_round_are_int8_and_marked(pixels, tmp_path):
    job = small_job("qat.quantize_adds=false")
    network = prepared_network(job)
    calibrate_on(network, pixels, "mse")
    assert not [name for name in network.placement.rounded_when_written if "add" in name]
    assert audit_layers(convert(network, job, tmp_path)[0], ()) == []
    assert conversion_differences(job.config) == ["it rounds the residual adds"]


def test_the_simulators_outputs_lie_on_the_trained_grids(demo_job, pixels, tmp_path):
    network, untrained = trained(tmp_path), calibrated(demo_job, pixels)
    layers, outputs = convert(network, demo_job, tmp_path, pixels)
    assert audit_layers(layers, ()) == []
    for name, values in zip(network.graph.outputs, outputs, strict=True):
        assert steps_off_grid(values, network, name) < 1e-3
        if name.startswith("boxes"):
            assert steps_off_grid(values, untrained, name) > 0.02


@pytest.mark.parametrize("algorithm", [None, "normal"])
def test_forks_simulate_what_one_process_does(demo_job, pixels, tmp_path, algorithm):
    network = demo_job.detector.network if algorithm else calibrated(demo_job, pixels)
    write_onnx(network, demo_job.network_head, onnx := tmp_path / "model.onnx")
    with toolkit_session(demo_job.config.rknn, tmp_path / "toolkit.log", simulators=3) as session:
        session.build(onnx, tmp_path / "model.rknn", BuildSettings(algorithm), pixels.numpy())
        alone = [next(session.simulate([image]))[0] for image in pixels.numpy()]
        together = [outputs[0] for outputs in session.simulate(pixels.numpy())]
        forks = psutil.Process(session.process.pid).children()
        assert len(forks) == 2
        forks[0].kill()
        with pytest.raises(RkqatError, match="lost one of its simulator processes"):
            list(session.simulate(pixels.numpy()))
    assert np.array_equal(alone, together)
    assert not np.array_equal(alone[0], alone[1])
    _, left = psutil.wait_procs(forks, timeout=1)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


def test_the_audit_rejects_a_graph_without_preactivation_quantizers(demo_job, pixels, tmp_path):
    network = calibrated(demo_job, pixels)
    network.placement = dataclasses.replace(network.placement, declared=frozenset())
    layers, _ = convert(network, demo_job, tmp_path)
    assert "compiled as FP16, not INT8" in (finding := audit_layers(layers, ())[0])
    assert "model.2.cv1," in finding
    assert len(summarise(layers)["float_layers"]) >= 60


@pytest.mark.parametrize("regions", [["backbone", "neck"], ["neck"], ["backbone", "head"]])
def test_exactly_the_regions_left_out_compile_as_fp16(demo_job, pixels, tmp_path, regions):
    int8 = demo_job.detector.ops_in(regions)
    fp16 = demo_job.detector.regions.keys() - int8
    network = calibrated(demo_job, pixels, int8)
    layers, outputs = convert(network, demo_job, tmp_path, pixels[:2])
    assert fp16 - {"model.10.resize"} <= set(summarise(layers)["float_layers"]) <= fp16
    assert audit_layers(layers, fp16) == []
    assert "compiled as INT8, not FP16" in audit_layers(layers, fp16 | int8)[0]
    twin = network(pixels[:2])[0]
    assert (twin - outputs[0]).norm() < 0.03 * twin.norm()
