"""A job's network as it is before training: with its quantizers, and calibrated."""

from pathlib import Path

import torch
from torch import Tensor

from rkqat.detector.box_centring import BoxCentring
from rkqat.job import Job
from rkqat.plan import Plan
from rkqat.quant.calibration import calibrate
from rkqat.quant.network import Network
from rkqat.quant.placement import place
from rkqat.quant.rounding import WeightRounding
from rkqat.quant.scheme import Scheme
from rkqat.reporting.results import installed_versions
from rkqat.storage import cached_folder, digest
from rkqat.tensor_files import save_tensors
from rkqat.training.distillation import CurvatureProbe

TRAINING_ONLY = {
    "scale_lr", "scale_gradient", "widen", "narrow_until", "freeze_bn_at", "freeze_scale_at",
    "bn_reestimation",
}  # fmt: skip
"""The keys under `qat` that calibration does not read. Any other makes a new cache entry."""


def prepared_network(plan: Plan) -> Network:
    """A copy of the float network with the config's quantizers, not yet calibrated."""
    qat, float_network = plan.config.qat, plan.detector.network
    scheme = Scheme(
        scale=qat.scale,
        symmetric_activations=qat.activations == "symmetric",
        per_channel_weights=qat.weights == "per_channel",
        lsq_gradient=qat.scale_gradient == "lsq",
    )
    placement = place(float_network.graph, plan.int8_ops, qat.quantize_adds)
    network = float_network.with_placement(placement, scheme)
    if qat.fold_bn:
        network.fold_norms()
    return network


def load_initial_network(job: Job) -> Network:
    """The network before training: calibrated, unless it trains in float."""
    network = prepared_network(job)
    if job.config.fake_quantizes:
        network.load_state_dict(calibrated_state(job))
    return network


def calibrate_network(network: Network, job: Job) -> None:
    config = job.config.calibration
    # Centring changes weights, so it comes before they are rounded.
    steps: list[BoxCentring | WeightRounding] = []
    if config.method == "sensitivity":
        steps.append(BoxCentring(network))
    if config.rounding == "compensated":
        steps.append(WeightRounding(network))
    batches = (torch.from_numpy(image)[None] for image in job.calibration_images())
    calibrate(network, batches, config.method, CurvatureProbe(), [step.read for step in steps])
    for step in steps:
        step.apply()


def calibrated_state(job: Job) -> dict[str, Tensor]:
    """From the cache, so that a sweep's jobs calibrate once for each way of quantizing."""
    config = job.config

    def build(folder: Path) -> None:
        calibrate_network(network := prepared_network(job), job)
        save_tensors(network.state_dict(), folder / "state.pt")

    key = digest(
        [job.inputs["weights"], job.inputs["calibration images"], job.device.type],
        [config.calibration.method, config.calibration.rounding],
        config.qat.model_dump(exclude=TRAINING_ONLY),
        installed_versions(),
    )
    entry = cached_folder(f"calibrations/{key}", build)
    return torch.load(entry / "state.pt", weights_only=True)
