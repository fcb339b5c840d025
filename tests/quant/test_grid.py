import pytest
import torch

from rkqat.quant.grid import Grid, fake_quantize, grid_spanning, straight_through, weight_grid


@pytest.mark.parametrize("seed", range(20))
def test_a_grid_holds_zero_and_rounds_its_range_to_half_a_step(seed):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(500, generator=generator) + seed % 9 - 4) * 10.0 ** (seed % 5 - 3)
    grid = grid_spanning(values.min(), values.max())
    snapped = grid.snap(values)
    assert grid.snap(torch.zeros(1)) == 0
    assert (snapped - values).abs().max() <= grid.scale * 0.5001
    assert torch.equal(grid.snap(snapped), snapped)
    assert torch.equal(fake_quantize(values * 2, grid), grid.snap(values * 2))


def test_weights_span_each_channel_from_minimum_to_maximum():
    weight = torch.tensor([[-1.0, 0.5, 4.1], [0.2, 1.0, 2.55], [0, 0, 0]]).view(3, 3, 1, 1)
    grid = weight_grid(weight)
    assert grid.scale.flatten()[:2].tolist() == pytest.approx([0.02, 0.01])
    assert grid.zero_point.flatten().tolist() == [-78, -128, -128]
    assert grid.snap(weight)[2].abs().sum() == 0


def test_gradients_equal_those_of_the_plain_straight_through_formula():
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(1000, generator=generator) * 3, torch.tensor(0.02), torch.tensor(-60.0)]
    upstream = torch.randn(1000, generator=generator).double()

    def plain(values, grid):
        scaled = values / grid.scale
        levels = straight_through(scaled, scaled.round()) + grid.zero_point
        clipped = levels.detach().clamp(-128, 127)
        return (levels.where(levels == clipped, clipped) - grid.zero_point) * grid.scale

    gradients = []
    for quantize in (fake_quantize, plain):
        values, scale, zero_point = inputs = [each.double().requires_grad_() for each in start]
        output = quantize(values, Grid(scale, zero_point))
        gradients.append(torch.autograd.grad(output, inputs, upstream))
    assert 0 < (gradients[0][0] == 0).sum() < 1000
    for ours, expected in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, expected)
