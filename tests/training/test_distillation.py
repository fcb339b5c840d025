import pytest
import torch

from rkqat.training.distillation import CurvatureProbe, distillation_loss


@pytest.mark.parametrize("output", [0, 1], ids=["boxes", "scores"])
def test_the_probe_predicts_the_loss_of_a_small_error(output):
    torch.manual_seed(0)
    logits = [torch.randn(1, channels, 4, 4).double().requires_grad_() for channels in (64, 5)]
    error, probe = 0.01 * torch.randn_like(logits[output]), CurvatureProbe()
    slopes = [
        (torch.autograd.grad(probe(logits), logits)[output] * error).sum() for _ in range(999)
    ]
    predicted = torch.stack(slopes).square().mean() / 2 / logits[1].sigmoid().amax(1).sum()
    moved = [each + error if index == output else each for index, each in enumerate(logits)]
    assert predicted.item() == pytest.approx(distillation_loss(moved, logits).item(), rel=0.15)
