"""Loads an ultralytics checkpoint as a Network with box logits and scores for each stride."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rkqat.config import Region
from rkqat.data.samples import Size
from rkqat.detector.library import Detect, DetectionModel
from rkqat.detector.pickles import read_checkpoint
from rkqat.errors import RkqatError
from rkqat.export.layouts import six_outputs
from rkqat.quant.network import Network
from rkqat.quant.tracing import trace


@dataclass(frozen=True)
class Detector:
    network: Network
    """In float. Its outputs are box logits, then scores, for each stride in turn."""
    names: list[str]
    strides: list[int]
    box_bins: int
    trained_size: int | list[int]
    regions: dict[str, Region]
    """By operation name."""

    def ops_in(self, regions: Collection[Region]) -> set[str]:
        return {name for name, region in self.regions.items() if region in regions}

    def ops_matching(self, pattern: str) -> set[str]:
        """The convolutions that a name, a block's name or a shell pattern stands for."""
        names = (op.name for op in self.network.graph.convs)
        return {
            name for name in names if any(fnmatchcase(name, pattern + end) for end in ("", ".*"))
        }

    def with_whole_layers(self, convs: set[str]) -> set[str]:
        """Adds the other operations of each layer whose convolutions are all among `convs`.

        The compiler does not keep an add or a concat in FP16 between INT8 neighbours.
        """
        layers = {layer_of(name) for name in convs}
        layers -= {layer_of(op.name) for op in self.network.graph.convs if op.name not in convs}
        return convs | {name for name in self.regions if layer_of(name) in layers}

    def input_size(self, requested: int | tuple[int, int] | None) -> Size:
        size = requested or self.trained_size
        height, width = (size, size) if isinstance(size, int) else (size[0], size[-1])
        if height % max(self.strides) or width % max(self.strides):
            raise RkqatError(
                f"model.imgsz must be a multiple of the model's largest stride, "
                f"{max(self.strides)}; it is {height}x{width}."
            )
        return height, width


def layer_of(op_name: str) -> int:
    return int(op_name.split(".")[1])


def load_detector(path: Path) -> Detector:
    model, training_arguments = load_ultralytics_model(path)
    head = model.model[-1]
    strides = [int(stride) for stride in head.stride]
    outputs = [output.name for output in six_outputs(strides)]
    graph, convs = trace(_SplitOutputs(model), outputs)

    def region(op_name: str) -> Region:
        layer = layer_of(op_name)
        if layer < len(model.yaml["backbone"]):
            return "backbone"
        return "head" if layer == head.i else "neck"

    return Detector(
        network=Network(graph, convs).requires_grad_(False),
        names=[str(model.names[index]) for index in range(head.nc)],
        strides=strides,
        box_bins=head.reg_max,
        trained_size=training_arguments.get("imgsz", 640),
        regions={op.name: region(op.name) for op in graph.ops},
    )


def detector_of_network(
    network: Network, names: list[str], strides: list[int], size: Size
) -> Detector:
    """Finds the regions from the graph: the neck starts at the first resize, and the head is what
    serves one output alone."""
    graph, regions = network.graph, dict[str, Region]()
    served = {output: {output} for output in graph.outputs}
    for op in reversed(graph.ops):
        outputs = set[str]().union(*(served.get(tensor, ()) for tensor in op.outputs))
        for tensor in op.inputs:
            served[tensor] = served.get(tensor, set()) | outputs
        regions[op.name] = "head" if len(outputs) == 1 else "backbone"
    in_neck = set[str]()
    for op in graph.ops:
        if regions[op.name] != "head" and (op.kind == "resize" or in_neck.intersection(op.inputs)):
            regions[op.name] = "neck"
            in_neck.update(op.outputs)
    boxes = next(op for op in graph.ops if graph.outputs[0] in op.outputs)
    bins = network.conv(boxes).conv.out_channels // 4
    return Detector(network, names, strides, bins, list(size), regions)


def load_ultralytics_model(path: Path) -> tuple[DetectionModel, dict[str, Any]]:
    if path.suffix.lower() != ".pt":
        raise RkqatError(f"{path} is neither an ultralytics checkpoint (.pt) nor an .onnx file.")
    checkpoint = read_checkpoint(path)
    model: Any = checkpoint.get("ema") or checkpoint.get("model")
    if not hasattr(model, "state_dict"):
        raise RkqatError(f"{path} holds no model. Give a checkpoint that ultralytics saved.")
    kind = type(model.model[-1] if isinstance(model, DetectionModel) else model)
    if kind is not Detect:
        raise RkqatError(f"{path} is a {kind.__name__} model; only YOLOv8 detection is supported.")
    if getattr(model.model[-1], "one2one_cv2", None) is not None:
        raise RkqatError(f"{path} has an NMS-free head; only YOLOv8 detection is supported.")
    return model.float().eval(), dict(checkpoint.get("train_args") or {})


class _SplitOutputs(nn.Module):
    """Stops before decoding. One INT8 tensor for both pixels and scores rounds every score to 0."""

    def __init__(self, model: DetectionModel) -> None:
        super().__init__()
        self.model = model.model

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = logits_by_stride(self.model, images)
        outputs[1::2] = map(torch.sigmoid, outputs[1::2])
        return outputs


def logits_by_stride(model: Any, images: Tensor) -> list[Tensor]:
    """Box logits, then class logits, for each stride, from ultralytics' list of layers."""
    *layers, head = model
    features = [images]

    def source(index: int) -> Tensor:
        return features[index if index < 0 else index + 1]

    for layer in layers:
        inputs = source(layer.f) if isinstance(layer.f, int) else [*map(source, layer.f)]
        features.append(layer(inputs))
    levels = zip(head.f, head.cv2, head.cv3, strict=True)
    return [branch(source(index)) for index, *branches in levels for branch in branches]
