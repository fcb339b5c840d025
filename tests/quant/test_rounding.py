import pytest
import torch
from torch import nn

from rkqat.quant.calibration import calibrate
from rkqat.quant.network import Network
from rkqat.quant.placement import place
from rkqat.quant.rounding import WeightRounding
from rkqat.quant.scheme import Scheme
from rkqat.quant.tracing import trace


class OneConv(nn.Sequential):
    def forward(self, images):
        return [super().forward(images)]


def one_conv(per_channel=True, groups=1):
    torch.manual_seed(0)
    module = OneConv(nn.Conv2d(3, 12, 5, 2, 2, groups=groups, bias=False), nn.BatchNorm2d(12))
    module[1].weight.data = torch.linspace(-2, 3.5, 12)  # one gain is 0, and some are negative
    graph, convs = trace(module, ["out"])
    return Network(graph, convs, place(graph, ["0"]), Scheme(per_channel_weights=per_channel))


def round_weights(network, batches):
    rounding = WeightRounding(network)
    calibrate(network, batches, "minmax", None, [rounding.read])
    rounding.apply()


def folded(network):
    return network.conv(network.graph.ops[0]).folded()


@pytest.mark.parametrize("per_channel", [True, False])
def test_errors_cancel_on_images_that_calibration_did_not_see(pixels, per_channel):
    def error(network):
        inputs, conv = pixels[4:].permute(0, 3, 1, 2) / 255, network.conv(network.graph.ops[0])
        return (conv(inputs, network.scheme.weight_grid) - exact).square().mean()

    nearest, compensated = one_conv(per_channel), one_conv(per_channel)
    (exact,) = nearest(pixels[4:], quantized=False)
    round_weights(compensated, [pixels[:4]])
    assert error(compensated) < 0.2 * error(nearest)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("brightness", [1, 0])
def test_rounded_weights_lie_on_the_grid_that_export_makes_for_them(
    pixels, per_channel, brightness
):
    network = one_conv(per_channel)
    before = network.scheme.weight_grid(folded(network)[0])
    round_weights(network, [pixels * brightness])
    weight, _ = folded(network)
    after = network.scheme.weight_grid(weight)
    torch.testing.assert_close(after.scale, before.scale, rtol=1e-5, atol=0)
    assert ((after.snap(weight) - weight) / after.scale).abs().max() < 1e-3


def test_a_grouped_convolution_is_left_as_it_is(pixels):
    network = one_conv(groups=3)
    round_weights(network, [pixels])
    assert all(map(torch.equal, folded(network), folded(one_conv(groups=3)), strict=True))
