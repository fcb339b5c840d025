import pytest
import torch
from torch import nn

from rkqat.errors import RkqatError
from rkqat.quant.tracing import trace
from tests.support import calibrated


def test_quantizers_off_equals_the_float_model(demo_job, pixels):
    network, expected = calibrated(demo_job, pixels), demo_job.detector.network(pixels)
    assert all(map(torch.equal, network(pixels, quantized=False), expected, strict=True))
    assert not any(map(torch.equal, network(pixels), expected, strict=True))


def test_the_copy_for_inference_computes_the_same(demo_job, pixels):
    network = calibrated(demo_job, pixels, demo_job.detector.ops_in(["backbone", "head"]))
    for quantized in (True, False):
        expected = network(pixels, quantized=quantized)
        assert all(
            map(torch.equal, network.for_inference(quantized)(pixels), expected, strict=True)
        )


def test_adds_and_concats_inside_blocks_get_quantizers(demo_job, pixels):
    placement = calibrated(demo_job, pixels).placement
    assert {"model.2.m.0.add", "model.2.concat", "boxes_8"} <= placement.rounded_when_written
    assert placement.rounded_when_read == {"images"}
    assert not [name for name in placement.tensors if "split" in name or "pool" in name]


def test_the_grid_before_an_activation_is_not_applied(demo_job, pixels):
    network = calibrated(demo_job, pixels)
    before = network(pixels)
    assert len(network.placement.declared) == 60
    for name in network.placement.declared:
        network.quantizer(name).set_range(torch.tensor(-1e-3), torch.tensor(1e-3))
    assert all(map(torch.equal, network(pixels), before, strict=True))


@pytest.mark.parametrize("regions", [["backbone", "neck", "head"], ["neck"]])
def test_every_learned_scale_gets_a_gradient(demo_job, pixels, regions):
    network = calibrated(demo_job, pixels, demo_job.detector.ops_in(regions)).train()
    sum(output.square().mean() for output in network(pixels, logits=True)).backward()
    scales = [network.quantizer(name).log_scale for name in network.placement.adjustable]
    assert len(scales) > 20
    assert all(scale.grad != 0 and scale.grad.isfinite() for scale in scales)


def test_an_operation_without_a_rule_is_named():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.odd = nn.Conv2d(3, 4, 1), nn.Softplus()

        def forward(self, images):
            return [self.odd(self.conv(images))]

    with pytest.raises(RkqatError, match="no quantization rule for Softplus in odd"):
        trace(Model(), ["out"])
