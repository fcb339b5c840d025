"""Sets BatchNorm's running statistics to those of a fixed set of images.

Rebasing before training and re-estimating on the same images afterwards cancel exactly if the
weights have not changed. The sampling noise of small batches therefore never reaches the model.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from rkqat.quant.activation_store import ActivationStore
from rkqat.quant.graph import Op
from rkqat.quant.network import Network


def rebase_batch_norm(network: Network, batches: Iterable[Tensor]) -> None:
    """Replace the statistics, and adjust BatchNorm's weight and bias to preserve the function."""
    _update_statistics(network, batches, preserve_function=True)


def reestimate_batch_norm(network: Network, batches: Iterable[Tensor]) -> None:
    """Replace the statistics, and keep BatchNorm's weight and bias."""
    _update_statistics(network, batches, preserve_function=False)


@torch.no_grad()
def _update_statistics(
    network: Network, batches: Iterable[Tensor], preserve_function: bool
) -> None:
    """Run all batches through one operation at a time, since a layer's statistics depend on the
    updated statistics of all earlier layers."""
    graph, was_training = network.graph, network.training
    network.eval()
    with tempfile.TemporaryDirectory(prefix="rkqat-") as spill_directory:
        store, batch_indices = ActivationStore(Path(spill_directory)), []
        for index, pixels in enumerate(batches):
            store.put_tensors(index, network.normalize_input(pixels.to(network.device)))
            batch_indices.append(index)
        for op in graph.ops:
            if op.kind == "conv":
                inputs = (store.get_tensor(index, op.inputs[0]) for index in batch_indices)
                _update_layer(network, op, inputs, preserve_function)
            for index in batch_indices:
                outputs = network.forward_op(op, {n: store.get_tensor(index, n) for n in op.inputs})
                for name in graph.released_tensors[op.name]:
                    store.delete_tensor(index, name)
                store.put_tensors(index, {n: outputs[n] for n in outputs if any(graph.readers(n))})
    network.train(was_training)


def _update_layer(
    network: Network, op: Op, batches: Iterable[Tensor], preserve_function: bool
) -> None:
    """The variance comes from the float weight, because the quantized weight depends on the
    variance. The mean comes from the quantized weight, as it does in live BatchNorm."""
    layer, is_int8 = network.conv(op), op.name in network.placement.int8_ops
    if (norm := layer.norm) is None:
        return
    assert norm.running_mean is not None and norm.running_var is not None
    image_count, input_sum = 0, torch.zeros((), device=network.device)
    moments = torch.zeros(2, norm.num_features, dtype=torch.float64, device=network.device)
    for inputs in batches:
        if is_int8:
            (inputs,) = network.quantize_inputs(op, [inputs])
        outputs = layer.convolve_unfolded(inputs)
        mean, variance = (value.double() for value in torch.batch_norm_update_stats(
            outputs, None, None, momentum=0
        ))  # fmt: skip
        moments += len(inputs) * torch.stack([mean, variance + mean.square()])
        image_count += len(inputs)
        input_sum = input_sum + inputs.sum(0, keepdim=True)
    mean, mean_square = moments / image_count

    old_scale = layer.gain()
    norm.running_var.copy_((mean_square - mean.square()).clamp(min=0))
    if preserve_function:
        norm.weight.copy_(old_scale * (norm.running_var + norm.eps).sqrt())
    weight, _ = layer.folded()
    error = network.scheme.weight_grid(weight).snap(weight) - weight if is_int8 else None
    # A convolution is linear, so its mean output is its output for the mean input.
    mean = layer.convolve_unfolded(input_sum / image_count, error).mean((0, 2, 3))
    if preserve_function:
        norm.bias.add_((mean - norm.running_mean) * old_scale)
    norm.running_mean.copy_(mean)
