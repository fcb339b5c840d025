"""Precision and fusing change how fast a step is, and not what it computes."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from rkqat.cli import config_from
from rkqat.hardware import has_bfloat16_cores
from rkqat.job import Job, load_job
from rkqat.quant.compiling import can_compile
from rkqat.quant.grid import Grid
from rkqat.quant.tail import Tail
from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.distillation import distillation_loss
from rkqat.training.fit import train_network
from rkqat.training.preparing import prepared_network
from tests.conftest import unavailable
from tests.support import ROOT, calibrated, calibration_pixels, small_job, trained
from tests.training.watching import Watch

CPU = torch.device("cpu")
on_bfloat16_cores = pytest.mark.skipif(not has_bfloat16_cores(CPU), reason="no AVX512-BF16")


@pytest.fixture(scope="module")
def compiler():
    return can_compile(CPU) or unavailable("torch.compile finds no C++ compiler")


def loss_and_gradients(network, teacher, pixels, fused):
    loss = distillation_loss(network(pixels, logits=True, fused=fused), teacher)
    used = [network.quantizer(name).log_scale for name in sorted(network.placement.adjustable)]
    used += [each for each in network.convs.parameters() if each.ndim == 4]
    return loss, torch.autograd.grad(loss, used)


def test_fused_kernels_give_the_same_loss_and_gradients(compiler, demo_job, pixels):
    network = calibrated(demo_job, pixels).train()
    network.freeze(norms=True, scales=False)
    for batch in (pixels, pixels[:1, :96]):
        teacher = demo_job.detector.network(batch, logits=True)
        fused, plain = (loss_and_gradients(network, teacher, batch, f) for f in (True, False))
        torch.testing.assert_close(fused, plain, rtol=0.02, atol=1e-5)


@pytest.mark.parametrize("fused", [True, False])
def test_bfloat16_values_are_rounded_in_float32(compiler, fused):
    values = torch.linspace(-12, 12, 4096).view(1, 4, 32, 32).bfloat16().requires_grad_()
    grid = Grid(torch.tensor(0.0937), torch.tensor(3.0))
    expected = grid.snap(values.detach().float()).bfloat16()
    assert torch.equal(Tail(values).rounded(grid, fused), expected)
    assert not torch.equal(grid.snap(values.detach()), expected)


def test_only_a_long_run_is_fused_and_in_bfloat16(compiler):
    short, long = small_job(), small_job("train.epochs=100")
    assert (short.fuses, short.precision) == (False, "float32")
    assert (long.fuses, long.precision == "bfloat16") == (True, has_bfloat16_cores(CPU))
    refused = small_job("train.epochs=100", "run.compile=false")
    assert (refused.fuses, refused.precision) == (False, "float32")
    assert small_job("run.compile=true").fuses


def test_a_machine_without_a_compiler_goes_on_unfused(tmp_path):
    code = "from tests.support import small_job; j = small_job('run.compile=true');"
    code += "print(j.fuses, j.precision)"
    bare = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    options = {"cwd": ROOT, "env": os.environ | bare, "capture_output": True, "text": True}
    assert subprocess.run([sys.executable, "-c", code], **options).stdout == "False float32\n"


@pytest.mark.parametrize("fused", ["true", "false"])
def test_mixed_precision_convolves_in_bfloat16_and_scores_in_float32(compiler, tmp_path, fused):
    seen = set()

    class Types(Watch):
        def on_train_start(self, trainer, module):
            module.network.convs["model/22/cv3/0/2"].register_forward_hook(
                lambda conv, _, output: seen.add((conv.training, output.dtype))
            )

    short = "data.train_limit=4", "train.epochs=1", f"run.compile={fused}"
    network = trained(tmp_path, "train.precision=bfloat16", *short, callbacks=[Types()])
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}
    assert {each.dtype for each in network.parameters()} == {torch.float32}


def test_a_finished_run_keeps_the_record_of_its_precision_on_another_machine(tmp_path, monkeypatch):
    def recorded():
        job = small_job("data.train_limit=4", "train.epochs=1")
        checkpoint = RunCheckpoint(tmp_path / "checkpoint.ckpt", job.training_inputs)
        return train_network(job, checkpoint)[1]["precision"]

    assert recorded() == "float32"
    monkeypatch.setattr(Job, "precision", "float16")
    assert recorded() == "float32"


@on_bfloat16_cores
@torch.no_grad()
def test_bfloat16_shifts_no_channel_of_a_real_model(on_the_slice):
    job = load_job(config_from(*on_the_slice, "calibration.images=4", "run.device=cpu"))
    exact, pixels = job.detector.network, calibration_pixels(job)
    tensors = {}
    exact(pixels[:2], observe=tensors.__setitem__)
    shifts = []
    for op, means in exact.input_means(pixels[2:]).items():
        inputs, conv = tensors[op.inputs[0]].bfloat16().float(), exact.conv(op)
        student, teacher = copy.deepcopy(conv).train(), copy.deepcopy(conv)
        student.norm_frozen, student.input_means = True, means
        teacher.settle_in_bfloat16(means)
        with torch.autocast("cpu"):
            plain, corrected = conv(inputs, None), student(inputs, None)
        assert torch.equal(teacher(inputs, None), corrected)
        errors = torch.stack([plain, corrected]) - conv(inputs, None)
        shifts.append(errors.mean((1, 3, 4)).norm(dim=1))
    plain, corrected = torch.stack(shifts).mean(0)
    assert corrected < 0.3 * plain


@pytest.mark.parametrize("scale", ["learned", "ema"])
def test_a_step_reads_no_value_on_the_host(demo_job, pixels, scale):
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises."""
    network = prepared_network(small_job(f"qat.scale={scale}")).to("meta").train()
    teacher = demo_job.detector.network.for_inference().to("meta")
    for frozen in (True, False):
        network.freeze(norms=frozen, scales=False)
        batch = pixels.to("meta")
        distillation_loss(network(batch, logits=True), teacher(batch, logits=True)).backward()
    assert all(each.grad.is_meta for each in network.convs.parameters())


@torch.no_grad()
def test_a_float16_teacher_needs_no_correction(demo_job, pixels):
    """It is a GPU's default. A CPU's autocast rounds to the same type."""
    teacher, batch = demo_job.detector.network.for_inference(), pixels[:2]
    with torch.autocast("cpu", torch.float16):
        mixed = teacher(batch, logits=True)
    exact, rounded = (each(batch, logits=True) for each in (teacher, calibrated(demo_job, pixels)))
    assert 0 < distillation_loss(mixed, exact) < 0.05 * distillation_loss(rounded, exact)
