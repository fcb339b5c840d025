"""The one place that imports ONNX Runtime, which reads its switches while it is imported."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rkqat.errors import RkqatError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

FATAL_ONLY = 4


class Runtime:
    """A model with one input, on the CPU."""

    def __init__(self, model: onnx.ModelProto, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Fused integer kernels saturate on CPUs without VNNI.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = _session(model, options)

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        """`images` are uint8 RGB in NHWC layout."""
        values = images.transpose(0, 3, 1, 2) / np.float32(255)
        with _explaining():
            return self.session.run(None, {self.session.get_inputs()[0].name: values})


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its constants and BN folded, in standard operations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(path := Path(scratch, "model.onnx"))
        _session(model, options)
        return onnx.load(path)


def _session(model: onnx.ModelProto, options: Any) -> Any:
    options.log_severity_level = FATAL_ONLY
    with _explaining():
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no narrower class
        raise RkqatError(f"ONNX Runtime cannot run the model: {error}") from error
