import pytest
import torch

from rkqat.training.preparing import calibrate_network, calibrated_state, prepared_network
from tests.support import small_job

TINY = "model.imgsz=64", "calibration.images=2"


@pytest.mark.parametrize(
    ("overrides", "shared"),
    [
        ("seed=1 train.lr=1e-3 qat.scale_lr=1e-2 qat.freeze_bn_at=0.5 qat.widen=2", True),
        ("qat.scale=ema", False),
        ("qat.regions=[neck]", False),
        ("calibration.method=mse", False),
        ("calibration.source=val", False),
        ("model.imgsz=96", False),
    ],
)
def test_a_cached_calibration_is_the_one_the_job_would_make(overrides, shared):
    first, job = calibrated_state(small_job(*TINY)), small_job(*TINY, *overrides.split())
    cached = calibrated_state(job)
    calibrate_network(network := prepared_network(job), job)
    torch.testing.assert_close(cached, network.state_dict(), rtol=0, atol=0)
    same = first.keys() == cached.keys() and all(torch.equal(first[k], cached[k]) for k in first)
    assert same == shared


def test_jobs_that_differ_only_in_training_calibrate_once(monkeypatch):
    calibrated_state(small_job(*TINY))
    monkeypatch.setattr("rkqat.training.preparing.calibrate_network", lambda *_: pytest.fail())
    assert calibrated_state(small_job(*TINY, "seed=2", "qat.freeze_bn_at=0.9"))
