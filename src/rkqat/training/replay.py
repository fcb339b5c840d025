"""Replays a step's thousands of small GPU kernels as a CUDA graph.

Launching them one by one takes several times as long as running them.
"""

import copy
import gc
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

ROOM_IN_STEPS = 3
"""One step's memory for the graph, one for a short batch beside it, and one to spare."""


class Replay:
    """Calls a module, with gradients. Its outputs last until the next call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.weights = dict(module.named_parameters())
        self.graph: Callable[..., Any] | None = None
        self.recorded: Hashable = None
        self.previous: Hashable = None

    def __call__(self, inputs: Tensor, mode: Hashable) -> Any:
        """`mode` holds whatever the module reads besides tensors. A call like the last one is
        worth recording."""
        kind = inputs.shape, mode
        if kind == self.previous != self.recorded and _has_room():
            self.release()
            self.graph, self.recorded = self._record(inputs), kind
        self.previous = kind
        if self.graph and kind == self.recorded:
            return self.graph(inputs, self.weights)
        return self.module(inputs)

    def copy_gradients(self) -> None:
        """A `.grad` can be the graph's own buffer, which the next replay overwrites."""
        for weight in self.weights.values():
            if weight.grad is not None:
                weight.grad = weight.grad.clone()

    def release(self) -> None:
        self.graph = self.recorded = None
        gc.collect()  # now, and not during a recording or in a forked loader

    def _record(self, inputs: Tensor) -> Callable[..., Any]:
        # The same memory, without autograd's ties to the stream of earlier steps.
        aliases = {
            name: weight.detach().requires_grad_(weight.requires_grad)
            for name, weight in self.weights.items()
        }
        before = copy.deepcopy(self.module.state_dict())
        graph = torch.cuda.make_graphed_callables(
            lambda inputs, weights: functional_call(self.module, weights, inputs),
            (inputs.clone(), aliases),  # type: ignore[arg-type]  # any nest of tensors will do
            num_warmup_iters=1,
            allow_unused_input=True,
            capture_error_mode="thread_local",  # the loader's thread goes on pinning memory
        )
        self.module.load_state_dict(before)  # warming up moved the running statistics
        return graph


def _has_room() -> bool:
    """A step that fills the GPU keeps it busy anyway."""
    ours_or_free = torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]
    return ROOM_IN_STEPS * torch.cuda.max_memory_allocated() < ours_or_free
