"""Each key changes what it claims to, starting from the shipped defaults."""

import copy

import pytest
import torch

from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.distillation import distillation_loss
from rkqat.training.fit import train_network
from rkqat.training.preparing import prepared_network
from tests.support import calibrate_on, calibrated, calibration_pixels, changed, small_job, trained
from tests.training.watching import Watch, watched

WEIGHT, SCALE = "convs.model/1.conv.weight", "quantizers.model/1.log_scale"


def first_move(watch, name):
    return watch.states[1][name] - watch.states[0][name]


def scale_move_ratio(watch, other):
    return (first_move(watch, SCALE) / first_move(other, SCALE)).item()


def grids(network):
    return [network.quantizer(name).grid() for name in sorted(network.placement.adjustable)]


def test_scales_have_their_own_rate(tmp_path, default):
    watch = watched(tmp_path, "qat.scale_lr=0.01")
    assert scale_move_ratio(watch, default) == pytest.approx(10, rel=0.01)
    assert torch.equal(first_move(watch, WEIGHT), first_move(default, WEIGHT))


def test_lsq_divides_a_scales_gradient(demo_job, pixels):
    gradients = []
    for rule in ("plain", "lsq"):
        network = prepared_network(small_job("train.optimizer=sgd", f"qat.scale_gradient={rule}"))
        calibrate_on(network, pixels, "mse")
        network(pixels)[0].square().sum().backward()
        gradients.append(network.quantizer("model.1").log_scale.grad.item())
    assert gradients[0] / gradients[1] == pytest.approx((16 * 64 * 64 * 127) ** 0.5, rel=1e-3)


def test_ranges_start_wide_and_narrow_to_the_calibrated_ones(tmp_path):
    watch = watched(tmp_path, "qat.scale=fixed", "qat.widen=16", "qat.narrow_until=0.4")
    exported = watch.network.quantizer("model.1").grid().scale.item()
    assert [scale / exported for scale in watch.scales] == pytest.approx([16, 8, 4, 2] + [1] * 6)


@pytest.mark.parametrize("scale", ["learned", "ema"])
def test_symmetric_activations_keep_a_zero_point_of_0(tmp_path, default, scale):
    network = trained(tmp_path, "qat.activations=symmetric", f"qat.scale={scale}")
    assert all(grid.zero_point == 0 for grid in grids(network))
    assert all(grid.zero_point != 0 for grid in grids(default.network)[3:])


def test_per_tensor_weights_share_one_grid(default):
    weight = default.states[0][WEIGHT]
    per_tensor = prepared_network(small_job("qat.weights=per_tensor")).scheme
    assert per_tensor.weight_grid(weight).snap(weight).unique().numel() <= 256
    assert default.network.scheme.weight_grid(weight).snap(weight).unique().numel() > 256


def test_folding_first_leaves_no_bn_and_the_same_outputs(tmp_path, demo_job, pixels):
    network = prepared_network(small_job("qat.fold_bn=true"))
    assert all(
        map(
            torch.equal,
            network(pixels, quantized=False),
            demo_job.detector.network(pixels),
            strict=True,
        )
    )
    watch = watched(tmp_path, "qat.fold_bn=true")
    assert not [name for name in watch.states[0] if "norm" in name]
    assert all(watch.changed("conv.bias"))


def test_sgd_follows_the_gradients_size_and_adamw_does_not(tmp_path, default):
    bias = "convs.model/1.norm.bias"
    assert first_move(default, bias).abs().tolist() == pytest.approx([3e-5] * 16, rel=0.02)
    moves = first_move(watched(tmp_path, "train.optimizer=sgd", "train.lr=0.01"), bias).abs()
    assert moves.max() > 3 * moves.min()


def test_weights_can_train_at_the_plain_rate(tmp_path, default):
    watch = watched(tmp_path, "train.weight_lr_per_step=null")
    assert first_move(watch, WEIGHT).abs().median() == pytest.approx(3e-5, rel=0.02)
    assert first_move(default, WEIGHT).abs().median() < 6e-6


def test_weight_decay_shrinks_weights_alone(tmp_path, default):
    watch = watched(tmp_path, "train.weight_decay=100")
    assert watch.states[1][WEIGHT].norm() < default.states[1][WEIGHT].norm()
    assert not any(
        changed(watch.states[1], default.states[1], ("bias", "log_scale", "norm.weight"))
    )


def test_warm_up_and_decay(tmp_path, default):
    watch = watched(tmp_path, "train.warmup=0.5", "train.decay=linear")
    shape = [0.2, 0.4, 0.6, 0.8, 1, 1, 0.8, 0.6, 0.4, 0.2]
    assert watch.rates == pytest.approx([3e-5 * factor for factor in shape])
    assert scale_move_ratio(watch, default) == pytest.approx(0.2, rel=0.01)
    assert default.rates[4] == pytest.approx(0.75 * 3e-5)  # a third of the way along the cosine


def test_the_share_of_mosaics(tmp_path, default):
    watch = watched(tmp_path, "train.close_mosaic=0", "train.mosaic=0.5")
    plain = list(map(torch.equal, torch.cat(watch.images), torch.cat(default.images), strict=True))
    assert 10 < sum(plain) < 30


def test_calibration_method_count_and_source(tmp_path, demo_job, pixels):
    def scales(*overrides):
        network = trained(tmp_path / "".join(overrides), "train.epochs=0", *overrides)
        return torch.stack([grid.scale for grid in grids(network)])

    searched, extremes = scales("seed=0"), scales("calibration.method=minmax")
    expected = torch.stack([grid.scale for grid in grids(calibrated(demo_job, pixels))])
    torch.testing.assert_close(searched[3:], expected[3:], atol=0, rtol=0.02)  # all but the boxes
    least_squares = scales("calibration.method=mse")
    assert (least_squares <= extremes * 1.0001).all()
    assert (least_squares < extremes * 0.9).any()
    assert (searched < least_squares * 0.9).any()
    more = scales("calibration.method=minmax", "calibration.images=20")
    assert (more >= extremes).all()
    assert (more > extremes).any()
    assert not torch.equal(scales("calibration.source=val"), searched)


def test_each_default_of_calibration_brings_yolov8n_closer_to_float(tmp_path, on_the_slice):
    setting = *on_the_slice, "model.imgsz=320", "data.train_limit=40", "train.epochs=0"
    setting += ("calibration.images=32",)
    unseen = calibration_pixels(small_job(*setting, "calibration.source=val"))[:12]
    teacher = small_job(*setting).detector.network(unseen, logits=True)

    def loss(override):
        network = trained(tmp_path / override, *setting, override)
        with torch.no_grad():
            return distillation_loss(network(unseen, logits=True), teacher)

    default = loss("seed=0")
    assert default < 0.8 * loss("calibration.rounding=nearest")
    assert default < 0.8 * loss("calibration.method=mse")


def test_the_best_holdout_check_can_be_kept(tmp_path):
    class Ruin(Watch):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 7:
                module.network.convs["model/1"].norm.bias.data += 3

    job, watch = small_job("train.keep=best", "train.holdout_checks=2"), Ruin()
    checkpoint = RunCheckpoint(tmp_path / "checkpoint.ckpt", job.training_inputs)
    network, record = train_network(job, checkpoint, callbacks=[watch])
    assert [point["step"] for point in record["curves"] if "holdout/map" in point] == [0, 5, 10]
    assert record["kept_step"] == 5
    kept = copy.deepcopy(network.state_dict())
    assert not any(changed(watch.states[5], kept, ""))
    assert not any(changed(train_network(job, checkpoint)[0].state_dict(), kept, ""))


def test_the_seed_changes_the_order_of_the_images(tmp_path, default):
    assert not torch.equal(watched(tmp_path, "seed=1").images[0], default.images[0])
