"""PyTorch, ONNX Runtime and the simulator behind one interface."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import onnx
import torch

from rkqat.board.decode import Head
from rkqat.detector.source import Source
from rkqat.export.runtime import Runtime
from rkqat.hardware import MOST_AT_ONCE, has_int8_cores, side_by_side
from rkqat.quant.integer_twin import IntegerTwin
from rkqat.quant.network import Network
from rkqat.toolkit.client import Session

GPU_BATCH = 8
Predictor = Callable[[Iterable[np.ndarray]], Iterator[list[np.ndarray]]]
"""Turns letterboxed uint8 RGB images into each one's raw outputs. It may read ahead."""


class Backend(NamedTuple):
    predict: Predictor
    head: Head
    where: str


def float_backend(source: Source) -> Backend:
    """The model as the user gave it, so that no step of rkqat's is part of the reference."""
    if source.exported is not None:
        return in_onnx_runtime(source.exported, source.head)
    assert source.detector is not None
    return in_pytorch(source.detector.network, source.head)


def in_pytorch(network: Network, head: Head) -> Backend:
    def predict(images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        device = network.device
        on_bytes = network.placement.int8_ops and has_int8_cores(device)
        settled = IntegerTwin(network) if on_bytes else network.for_inference()

        @torch.no_grad()
        def outputs_for(*batch: np.ndarray) -> list[list[np.ndarray]]:
            outputs = settled(torch.from_numpy(np.stack(batch)).to(device))
            return [*map(list, zip(*(output.cpu().numpy() for output in outputs), strict=True))]

        if device.type == "cpu":
            yield from chain.from_iterable(side_by_side(outputs_for, images))
        else:
            for batch in batched(images, GPU_BATCH, strict=False):
                yield from outputs_for(*batch)

    return Backend(predict, head, "PyTorch")


def in_onnx_runtime(model: onnx.ModelProto, head: Head) -> Backend:
    def predict(images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        run = Runtime(model, max(torch.get_num_threads() // MOST_AT_ONCE, 1))
        return side_by_side(lambda image: [each[0] for each in run(image[None])], images)

    return Backend(predict, head, "ONNX Runtime")


def in_simulator(session: Session, head: Head) -> Backend:
    return Backend(session.simulate, head, "simulator")
