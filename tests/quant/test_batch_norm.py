import copy

import pytest
import torch

from rkqat.quant import activation_store
from rkqat.quant.batch_norm import rebase_batch_norm, reestimate_batch_norm
from rkqat.quant.clipping import measure_clipped_fractions
from rkqat.quant.network import FLOAT
from tests.support import calibrated, changed


@pytest.fixture
def small_pixels(pixels):
    return pixels[:5, 64:192, 64:192]


@pytest.fixture
def float_network(demo_job):
    return demo_job.detector.network.with_placement(FLOAT)


@torch.no_grad()
def test_rebasing_changes_the_statistics_and_preserves_the_outputs(float_network, small_pixels):
    before, expected = copy.deepcopy(float_network.state_dict()), float_network(small_pixels)
    rebase_batch_norm(float_network, small_pixels[:3].split(2))
    assert all(changed(before, float_network.state_dict(), ("running_mean", "running_var")))
    torch.testing.assert_close(float_network(small_pixels), expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_reestimation_equals_batch_statistics_of_all_images(float_network, small_pixels):
    expected = copy.deepcopy(float_network).train()(small_pixels)
    reestimate_batch_norm(float_network, small_pixels.split(2))
    torch.testing.assert_close(float_network(small_pixels), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("per_channel", [True, False])
@torch.no_grad()
def test_reestimation_removes_batch_noise_exactly(demo_job, small_pixels, per_channel):
    network = calibrated(demo_job, small_pixels, per_channel_weights=per_channel)
    rebase_batch_norm(network, small_pixels.split(2))
    expected = network(small_pixels)
    network.train()(small_pixels[:1])
    assert not torch.equal(network.eval()(small_pixels)[0], expected[0])
    reestimate_batch_norm(network, small_pixels.split(2))
    torch.testing.assert_close(network(small_pixels), expected, rtol=0, atol=0)


def test_activations_beyond_the_memory_limit_are_spilled(float_network, small_pixels, monkeypatch):
    expected = copy.deepcopy(float_network)
    reestimate_batch_norm(expected, small_pixels.split(2))
    resident_bytes, spilled_counts, put = [], [], activation_store.ActivationStore.put_tensors

    def record_memory(store, *arguments):
        put(store, *arguments)
        entries = [entry for batches in store.entries.values() for entry in batches.values()]
        tensors = list(filter(torch.is_tensor, entries))
        resident_bytes.append(sum(each.untyped_storage().nbytes() for each in tensors))
        spilled_counts.append(len(entries) - len(tensors))

    monkeypatch.setattr(activation_store.ActivationStore, "put_tensors", record_memory)
    monkeypatch.setattr(activation_store, "MEMORY_LIMIT_BYTES", 500_000)
    reestimate_batch_norm(float_network, small_pixels.split(2))
    assert 0 < max(resident_bytes) <= 500_000
    assert max(spilled_counts) > 0
    assert not any(changed(expected.state_dict(), float_network.state_dict(), ""))


@torch.no_grad()
def test_clipped_fraction_counts_values_outside_the_range(demo_job, small_pixels):
    network, tensors = calibrated(demo_job, small_pixels), {}
    network(small_pixels, observe=tensors.__setitem__)
    values = tensors["model.1"]
    network.quantizer("model.1").set_range(values.min(), values.flatten().quantile(0.9))
    fractions = measure_clipped_fractions(network, small_pixels)
    assert fractions.keys() == network.placement.adjustable
    assert fractions["model.1"] == pytest.approx(0.1, abs=0.005)
