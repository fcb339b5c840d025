import pytest
import torch
from torch import nn
from torch.nn import functional

from rkqat.quant.folding import FoldedConv
from rkqat.quant.grid import weight_grid


@pytest.fixture(params=[False, True], ids=["no bias", "bias"])
def block(request):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, bias=request.param), nn.BatchNorm2d(6, 1e-3))
    with torch.no_grad():
        block[1].weight.copy_(torch.tensor([2, -1.5, 0.3, 0, 1, 5]))
        block[1].bias.normal_()
        block[1].running_mean.normal_()
        block[1].running_var.uniform_(0.01, 2)
    return block


@pytest.mark.parametrize("training", [False, True])
def test_folding_changes_no_output(block, training):
    inputs = torch.randn(3, 4, 9, 9)
    folded = FoldedConv(*block).train(training)
    expected = block.train(training)(inputs)
    torch.testing.assert_close(folded(inputs, None), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(folded.norm.running_mean, block[1].running_mean)


def test_it_is_the_folded_weights_that_are_quantized(block):
    folded, inputs = FoldedConv(*block).eval(), torch.randn(3, 4, 9, 9)
    weight, bias = folded.folded()
    expected = functional.conv2d(inputs, weight_grid(weight).snap(weight), bias, 2, 1)
    assert torch.equal(folded(inputs, weight_grid), expected)
    assert not torch.allclose(folded(inputs, None), expected, atol=1e-3)


def test_live_bn_sees_the_same_rounded_weights_as_frozen_bn(block):
    folded, inputs = FoldedConv(*block).train(), torch.randn(3, 4, 9, 9)
    folded.norm.eval()  # takes the live path, but with the running statistics
    live = folded(inputs, weight_grid)
    folded.norm_frozen = True
    torch.testing.assert_close(live, folded(inputs, weight_grid), atol=1e-4, rtol=1e-5)
