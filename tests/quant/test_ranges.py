import pytest
import torch
from torch import nn

from rkqat.quant.calibration import calibrate
from rkqat.quant.network import Network
from rkqat.quant.placement import place
from rkqat.quant.ranges import EVEN_SHARES, Candidates
from rkqat.quant.scheme import Scheme
from rkqat.quant.tracing import trace


class TwoBranches(nn.Module):
    """Red and green, each times its own gain, joined and weighed."""

    def __init__(self, gains, weights):
        super().__init__()
        self.red, self.green = (nn.Conv2d(3, 1, 1, bias=False) for _ in range(2))
        self.last = nn.Conv2d(2, 1, 1, bias=False)
        for conv, row in zip((self.red, self.green), torch.eye(2, 3) * gains, strict=True):
            conv.weight.data = row.view(1, 3, 1, 1)
        self.last.weight.data = torch.tensor(weights).view(1, 2, 1, 1)

    def forward(self, images):
        return [self.last(torch.cat([self.red(images), self.green(images)], 1))]


def uncalibrated(gains=(1.0, 1.0), weights=(1.0, 1.0), scale="learned"):
    graph, convs = trace(TwoBranches(torch.tensor(gains)[:, None], weights), ["out"])
    return Network(graph, convs, place(graph, [op.name for op in graph.ops]), Scheme(scale))


def calibrated(network, method="sensitivity"):
    pixels = torch.randint(256, (1, 64, 64, 3), generator=torch.Generator().manual_seed(0))
    calibrate(network, [pixels], method, lambda outputs: outputs[0].sum())
    return network


def concat_of(network):
    return network.quantizer(network.graph.ops[2].outputs[0])


def test_the_search_clips_a_rare_outlier_but_not_a_full_range():
    values = torch.linspace(0, 100, 4096)
    candidates = Candidates.within(values[0], values[-1], EVEN_SHARES, symmetric=False)
    assert candidates.best(candidates.costs(values, torch.ones(4096)))[1] >= 99
    with_outlier = torch.cat([torch.full((400,), 1e6), torch.zeros(3695), torch.ones(1)])
    assert 9.5 < candidates.best(candidates.costs(values, with_outlier))[1] < 12


def test_large_values_that_barely_reach_the_output_are_clipped():
    branches = {"gains": (1.0, 10.0), "weights": (1.0, 1e-5)}
    assert concat_of(calibrated(uncalibrated(**branches))).grid().scale * 255 < 1.1
    assert concat_of(calibrated(uncalibrated(**branches), "mse")).grid().scale * 255 > 9


def test_inputs_of_a_concat_share_its_quantizer():
    network = calibrated(uncalibrated(gains=(1.0, 0.8)))
    assert network.quantizer("red") is network.quantizer("green") is concat_of(network)


def test_moving_averages_are_never_shared():
    assert calibrated(uncalibrated(gains=(1.0, 0.8), scale="ema")).shared_from == {}


def test_a_checkpoint_keeps_what_is_shared():
    network, restored = calibrated(uncalibrated(gains=(1.0, 0.8))), uncalibrated()
    restored.load_state_dict(network.state_dict())
    assert restored.quantizer("green") is concat_of(restored)
    assert restored.quantizer("green").grid().scale.item() == pytest.approx(1 / 255, rel=0.02)
