import numpy as np
import onnx
import onnxruntime
import pytest

from rkqat.board.decode import Head
from rkqat.export.onnx_file import write_onnx
from tests.support import calibrated


def run_onnx(path, pixels):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"images": (pixels.permute(0, 3, 1, 2) / 255).numpy()})


def test_the_float_file_equals_pytorch_at_a_non_square_size(demo_job, pixels, tmp_path):
    network, image = demo_job.detector.network, pixels[:1, 32:224]
    write_onnx(network, Head(demo_job.network_head.outputs, (192, 256)), tmp_path / "float.onnx")
    for ours, expected in zip(
        run_onnx(tmp_path / "float.onnx", image), network(image), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_the_file_has_six_outputs_and_the_networks_scales(demo_job, pixels, tmp_path):
    network = calibrated(demo_job, pixels)
    write_onnx(network, demo_job.network_head, tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    shapes = {
        output.name: [side.dim_value for side in output.type.tensor_type.shape.dim]
        for output in graph.output
    }
    assert list(shapes.items()) == [
        (f"{role}_{stride}", [1, channels, 256 // stride, 256 // stride])
        for stride in (8, 16, 32)
        for role, channels in (("boxes", 64), ("scores", 4))
    ]
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for name in network.placement.rounded_when_written:
        grid = network.quantizer(name).grid()
        assert constants[f"{name}:scale"] == grid.scale.item()
        assert constants[f"{name}:zero_point"] == grid.zero_point.item()
    assert constants["scores_8:scale"] == pytest.approx(1 / 255)
