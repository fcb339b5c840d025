"""A config with its model loaded and checked: all that a run does apart from its data."""

from dataclasses import dataclass

import torch

from rkqat.board.decode import Head
from rkqat.config import Algorithm, Config, flatten, shown
from rkqat.data.samples import Size
from rkqat.detector.model import Detector
from rkqat.detector.source import Source, load_source
from rkqat.errors import RkqatError
from rkqat.export.layouts import NORMALIZED_OUTPUT, layout_outputs, six_outputs
from rkqat.rules import shipped_defaults
from rkqat.toolkit.client import BuildSettings

NEED_A_NETWORK = ("qat.", "export.", "calibration.method", "calibration.rounding")


@dataclass(frozen=True)
class Plan:
    config: Config
    source: Source
    device: torch.device

    @property
    def detector(self) -> Detector:
        if self.source.detector is None:
            raise RkqatError(f"The model cannot be run in PyTorch. {self.source.notes[-1]}")
        return self.source.detector

    @property
    def size(self) -> Size:
        return self.source.head.size

    @property
    def network_head(self) -> Head:
        """Of the model in PyTorch."""
        return Head(six_outputs(self.detector.strides), self.size)

    @property
    def exported_head(self) -> Head:
        """Of model.onnx and model.rknn."""
        if self.config.control == "single_output":
            return Head((NORMALIZED_OUTPUT,), self.size)
        layout = self.config.export.outputs
        if layout == "six" and (self.source.was_split or not self.source.detector):
            return self.source.head
        return Head(layout_outputs(layout, self.detector.strides), self.size)

    @property
    def has_twin(self) -> bool:
        return self.config.fake_quantizes and self.source.detector is not None

    @property
    def toolkit_algorithm(self) -> Algorithm | None:
        """How the toolkit chooses the scales of the run's own .rknn, if it does."""
        config = self.config
        if self.source.carries_scales:
            return None
        if config.fake_quantizes and not self.has_twin:
            return config.rknn.algorithm
        return config.toolkit_algorithm

    @property
    def build_settings(self) -> BuildSettings:
        # The toolkit's weight grids follow the trained ones; a float control gets its defaults.
        per_channel = self.config.qat.weights == "per_channel" or not self.has_twin
        return BuildSettings(self.toolkit_algorithm, per_channel)

    @property
    def int8_ops(self) -> set[str]:
        """What PyTorch fake-quantizes."""
        return _int8_ops(self.config, self.detector) if self.has_twin else set()

    @property
    def fp16_ops(self) -> set[str]:
        """What the toolkit is to compile as FP16."""
        return set() if self.toolkit_algorithm else self.detector.regions.keys() - self.int8_ops


def load_plan(config: Config) -> Plan:
    source = load_source(config.model)
    check_against_model(config, source)
    device = _device(config)
    # TF32, a GPU's default for float32 convolutions, is too coarse to round as the NPU does.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True  # or one seed would give many models
    if source.detector:
        source.detector.network.to(device)
    return Plan(config, source, device)


def check_precision(config: Config) -> None:
    if _device(config).type == "cpu" and config.train.precision == "float16":
        raise RkqatError("train.precision=float16 needs a GPU. On a CPU, use bfloat16.")


def check_against_model(config: Config, source: Source) -> None:
    """Refuses the keys that make no sense for this model or on this machine."""
    if not config.train.resume:  # what a GPU trained may be converted anywhere
        check_precision(config)
    if _device(config).type == "cuda" and config.run.devices > torch.cuda.device_count():
        raise RkqatError(
            f"run.devices={config.run.devices}, but PyTorch sees {torch.cuda.device_count()} GPUs."
        )
    if (detector := source.detector) is None:
        return _check_without_network(config, source)
    qat = config.qat
    for pattern in qat.fp16_layers:
        if not detector.ops_matching(pattern) & detector.ops_in(qat.regions):
            raise RkqatError(
                f"qat.fp16_layers: {pattern!r} matches no convolution in qat.regions. Their names "
                f"run from {min(convs := detector.ops_matching('*'))} to {max(convs)}; "
                "model.onnx lists them all."
            )
    names = _int8_ops(config, detector)
    int8 = [op for op in detector.network.graph.ops if op.name in names]
    if not any(op.kind == "conv" for op in int8):
        raise RkqatError("qat.fp16_layers leaves nothing in INT8. For that, use control=fp16.")
    if not qat.quantize_adds and not any(op.kind == "add" for op in int8):
        raise RkqatError("qat.quantize_adds=false would have no effect: no INT8 layer has an add.")
    has_bn = any(isinstance(each, torch.nn.BatchNorm2d) for each in detector.network.modules())
    if not has_bn and (qat.fold_bn or qat.freeze_bn_at != 0):
        raise RkqatError(
            "qat.freeze_bn_at and qat.fold_bn would have no effect: the checkpoint was saved with "
            "its BN already folded."
        )


def _check_without_network(config: Config, source: Source) -> None:
    refused = [
        f"{key}={shown(value)}"
        for key, value in flatten(config.plain()).items()
        if key.startswith(NEED_A_NETWORK) and value != shipped_defaults()[key]
    ]
    if config.trains:
        refused.append("training (use `rkqat convert`)")
    if config.control == "single_output" or (source.carries_scales and not config.fake_quantizes):
        refused.append(f"control={config.control}")
    if refused:
        raise RkqatError(f"{source.notes[-1]} That rules out {', '.join(refused)}.")


def _int8_ops(config: Config, detector: Detector) -> set[str]:
    convs = set[str]().union(*map(detector.ops_matching, config.qat.fp16_layers))
    return detector.ops_in(config.qat.regions) - detector.with_whole_layers(convs)


def _device(config: Config) -> torch.device:
    if config.run.device == "cuda" and not torch.cuda.is_available():
        raise RkqatError("run.device=cuda, but PyTorch sees no CUDA device. Give run.device=cpu.")
    wanted = config.run.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda" if wanted else "cpu")
