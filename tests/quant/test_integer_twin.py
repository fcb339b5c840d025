import pytest
import torch
from torch import nn

from rkqat.hardware import has_int8_cores
from rkqat.quant.calibration import calibrate
from rkqat.quant.integer_twin import IntegerTwin
from rkqat.quant.network import Network
from rkqat.quant.placement import place
from rkqat.quant.scheme import Scheme
from rkqat.quant.tracing import trace
from rkqat.training.preparing import calibrate_network, prepared_network
from tests.support import small_job

pytestmark = pytest.mark.skipif(not has_int8_cores(torch.device("cpu")), reason="no VNNI")


class Outputs(nn.Sequential):
    def forward(self, images):
        return [super().forward(images)]


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("signs", [[1, 1, 1], [1, -1, 0], [-1, -1, -1]])
@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU, nn.Identity])
@torch.no_grad()
def test_a_convolution_is_exact_wherever_its_zero_point_lies(per_channel, signs, activation):
    torch.manual_seed(0)
    module = Outputs(nn.Conv2d(3, 3, 3, 2, 1), activation())
    weight, signs = module[0].weight, torch.tensor(signs).view(3, 1, 1, 1)
    weight.copy_((weight.abs() * signs).where(signs != 0, weight))
    module[0].bias.copy_(-weight.sum((1, 2, 3)) / 2)
    graph, convs = trace(module, ["out"])
    network = Network(graph, convs, place(graph, ["0"]), Scheme(per_channel_weights=per_channel))
    pixels = torch.randint(256, (2, 64, 48, 3), dtype=torch.uint8)
    calibrate(network, [pixels], "minmax", None)
    twin = IntegerTwin(network)
    (actual,), (expected,) = twin(pixels), network(pixels)
    assert len(twin.convs) == 1
    assert expected.unique().numel() > 100
    assert (actual == expected).float().mean() > 0.999


@pytest.mark.parametrize(
    "override",
    [
        "seed=0",
        "qat.activations=symmetric",
        "qat.quantize_adds=false",
        "qat.regions=[neck]",
        "qat.fp16_layers=[model.0,model.4.m.0.cv1,model.9.cv1]",
    ],
)
@torch.no_grad()
def test_a_whole_network_is_nearer_to_its_twin_than_to_float(override):
    job = small_job(override, "calibration.rounding=nearest")
    calibrate_network(network := prepared_network(job), job)
    pixels = torch.from_numpy(next(job.calibration_images()))[None]
    actual, twin, unrounded = (
        torch.cat([each.flatten() for each in outputs])
        for outputs in (
            IntegerTwin(network)(pixels),
            network(pixels),
            network(pixels, quantized=False),
        )
    )
    assert (actual - twin).norm() < 0.7 * (unrounded - twin).norm()


@torch.no_grad()
def test_a_diverged_network_gives_outputs_and_no_traceback(demo_job, pixels):
    network = prepared_network(demo_job)
    for parameter in network.parameters():
        parameter.fill_(torch.nan)
    assert all(output.isnan().all() for output in IntegerTwin(network)(pixels[:1]))
