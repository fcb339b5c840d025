"""The model that a run starts from: an ultralytics checkpoint or someone's ONNX export."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from rkqat import limits
from rkqat.board.decode import Head, Output
from rkqat.config import ModelConfig
from rkqat.data.images import read_text
from rkqat.data.samples import Size
from rkqat.detector.model import Detector, detector_of_network, load_detector
from rkqat.detector.weights import locate_weights
from rkqat.errors import RkqatError
from rkqat.export import reading
from rkqat.export.cutting import Cut, cut_head
from rkqat.export.editing import (
    dimensions,
    ending_at,
    input_of,
    probe,
    set_input_shape,
    set_outputs,
)
from rkqat.export.layouts import six_outputs
from rkqat.export.rebuilding import rebuild
from rkqat.storage import digest, file_digest


@dataclass(frozen=True)
class Source:
    names: list[str]
    digest: str
    head: Head
    """Of `exported` if there is one, else of the detector."""
    detector: Detector | None
    """None for an export that cannot be rebuilt in PyTorch. The last note says why."""
    exported: onnx.ModelProto | None = None
    """The user's ONNX graph, with its head cut."""
    was_split: bool = False
    has_names: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def carries_scales(self) -> bool:
        return self.exported is not None and _is_quantized(self.exported)


def load_source(config: ModelConfig) -> Source:
    path = locate_weights(config.name, config.weights)
    limits.check_file_size(path, limits.MODEL_BYTES)
    if path.suffix.lower() != ".onnx":
        source = _from_checkpoint(path, config)
    else:
        try:
            source = _from_onnx(path, config)
        except RkqatError as error:
            raise RkqatError(f"{path}: {error}") from error
    limits.check_limit(str(path), len(source.names), limits.CLASSES, "classes")
    _check_input(source.head.size)
    return source


def _check_input(size: Sequence[int]) -> None:
    limits.check_limit("The model's input", max(size), limits.INPUT_SIDE, "pixels on a side")


def _from_checkpoint(path: Path, config: ModelConfig) -> Source:
    if config.names:
        raise RkqatError("model.names would have no effect: a checkpoint names its own classes.")
    detector = load_detector(path)
    head = Head(six_outputs(detector.strides), detector.input_size(config.imgsz))
    return Source(detector.names, file_digest(path), head, detector)


def _from_onnx(path: Path, config: ModelConfig) -> Source:
    model = reading.read_onnx(path)
    content = hashlib.sha256(model.graph.SerializeToString()).hexdigest()
    requested = (config.imgsz,) * 2 if isinstance(config.imgsz, int) else config.imgsz
    size = reading.fix_input(model, requested)
    _check_input([*size, *dimensions(input_of(model))])
    notes = reading.widen_to_float32(model)
    cut = cut_head(model)
    notes += reading.lower_opset(cut.model) + cut.notes
    head = Head(cut.outputs, size)
    count = _fix_shapes(cut, head)

    given = _read_names(config.names) if config.names else reading.class_names(model)
    names = [str(index) for index in range(count)] if given is None else given
    if len(names) != count:
        raise RkqatError(
            f"It has {count} classes but {len(names)} names. List them in a file, one to a line, "
            "and give that as model.names."
        )
    try:
        detector = _rebuilt(cut, names, size)
    except RkqatError as error:
        detector = None
        notes.append(f"{error} So it goes to the toolkit as it is, without rkqat's calibration.")
    identity = digest(content, names)
    return Source(names, identity, head, detector, cut.model, cut.was_split, bool(given), notes)


def _fix_shapes(cut: Cut, head: Head) -> int:
    """Sets the cut model to one image of the head's size. Returns how many classes it has."""
    height, width = head.size
    stride = max(output.stride for output in head.outputs) or 1
    if height % stride or width % stride:
        raise RkqatError(f"model.imgsz must be a multiple of its largest stride, {stride}.")
    set_input_shape(cut.model, [1, 3, height, width])
    names = [output.name for output in head.outputs]
    try:
        values = probe(cut.model, names)
    except RkqatError as error:
        raise RkqatError(
            f"It does not run on one image of {height}x{width}. Export it at that size, with a "
            f"batch of 1. {error}"
        ) from error
    set_outputs(cut.model, {n: [1, *v.shape] for n, v in zip(names, values, strict=True)})
    return head.merge(values).shape[1] - 4


def _rebuilt(cut: Cut, names: list[str], size: Size) -> Detector:
    if _is_quantized(cut.model):
        raise RkqatError("It already carries scales.")
    strides = sorted({output.stride for output in cut.outputs})
    own = {_kind(output): output.name for output in cut.outputs}
    six = six_outputs(strides)
    if not all(_kind(output) in own for output in six):
        raise RkqatError("Its outputs are not box logits and scores by stride.")
    model = ending_at(cut.model, [own[_kind(output)] for output in six])
    return detector_of_network(rebuild(model, [each.name for each in six]), names, strides, size)


def _kind(output: Output) -> tuple[str, int]:
    return output.role, output.stride


def _is_quantized(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in model.graph.node)


def _read_names(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
