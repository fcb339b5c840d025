import pytest
import torch

from rkqat.detector.box_centring import BoxCentring
from rkqat.detector.loss import joined
from rkqat.quant.calibration import calibrate
from rkqat.training.distillation import CurvatureProbe
from rkqat.training.preparing import prepared_network
from tests.support import calibration_pixels, small_job


def calibrated(job, pixels, centred):
    network = prepared_network(job)
    centring = BoxCentring(network)
    calibrate(network, pixels.split(1), "minmax", CurvatureProbe(), [centring.read])
    if centred:
        centring.apply()
    return network.requires_grad_(False)


def distances(outputs):
    return joined(outputs)[0].unflatten(1, (4, -1)).movedim(2, 3).softmax(3) @ torch.arange(16.0)


def side_errors(on_the_slice, images, centred, *overrides):
    """How far rounding the logits moves the sides of confident boxes on unseen images, in bins."""
    setting = *on_the_slice, "model.imgsz=320", f"data.train_limit={images}", *overrides
    job = small_job(*setting, f"calibration.images={images}")
    unseen = calibration_pixels(small_job(*setting, "calibration.source=val"))
    exact = job.detector.network(unseen)
    network = calibrated(job, calibration_pixels(job), centred)
    outputs = network(unseen, quantized=False)
    torch.testing.assert_close(distances(outputs), distances(exact), atol=1e-3, rtol=0)
    rounded = [
        network.quantizer(n).grid().snap(o)
        for n, o in zip(network.graph.outputs, outputs, strict=True)
    ]
    confident = joined(exact)[1].amax(1, keepdim=True) > 0.25
    return (distances(rounded) - distances(exact)).masked_select(confident).abs()


@pytest.mark.parametrize("activations", ["asymmetric", "symmetric"])
def test_no_box_moves_in_float_and_rounding_moves_them_less(on_the_slice, activations):
    centred, plain = (
        side_errors(on_the_slice, 100, each, f"qat.activations={activations}").median()
        for each in (True, False)
    )
    assert centred < 0.7 * plain


@pytest.mark.parametrize("images", [2, 20])
def test_few_calibration_images_move_no_side_far(on_the_slice, images):
    assert side_errors(on_the_slice, images, centred=True).max() < 0.5


def test_blank_images_leave_finite_weights(demo_job, pixels):
    network = calibrated(demo_job, pixels * 0, centred=True)
    assert all(values.isfinite().all() for values in network.state_dict().values())


def test_a_head_in_fp16_is_left_as_it_is(demo_job, pixels):
    network = calibrated(small_job("qat.regions=[backbone,neck]"), pixels, centred=True)
    assert all(
        map(
            torch.equal,
            network(pixels, quantized=False),
            demo_job.detector.network(pixels),
            strict=True,
        )
    )
