"""The typed schema of conf/. Defaults live in the YAML files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from rkqat.errors import RkqatError
from rkqat.limits import INPUT_SIDE

Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(gt=0, le=INPUT_SIDE)]
# Absolute, so that a run can be resumed from another working directory.
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Region = Literal["backbone", "neck", "head"]
Algorithm = Literal["normal", "mmse", "kl_divergence"]
Layout = Literal["six", "nine", "one"]
ReleaseName = Literal["yolov8n", "yolov8s", "yolov8m", "yolov8l", "yolov8x"]
Control = Literal["calibration", "fp16", "float_training", "kl_divergence", "mmse", "single_output"]

# Keys, or the starts of keys, by what they bear on.
BOOKKEEPING = ("run.", "wandb.", "report.", "rknn.python", "rknn.timeout_s", "train.resume")
PATHS = (
    "model.weights", "model.names", "teacher.weights", "data.root", "data.path", "calibration.path",
)  # fmt: skip
AFTER_TRAINING = ("rknn.", "export.", "data.val_limit")


def _in_network_order(regions: list[Region]) -> list[Region]:
    return [region for region in get_args(Region) if region in regions]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class ModelConfig(Section):
    name: Literal["demo", ReleaseName, "custom"]
    weights: UserPath | None
    """None takes the demo checkpoint, or Ultralytics' release file for the name."""
    imgsz: Side | tuple[Side, Side] | None
    """A size or [height, width]. None takes the size that the checkpoint was trained at."""
    names: UserPath | None = None
    """A file with a class name on each line, for an .onnx that does not hold them."""


class TeacherConfig(Section):
    """The model to distil from. With every key None, it is the float model at model.imgsz."""

    name: ReleaseName | None
    """Ultralytics' release file to download if `weights` is None."""
    weights: UserPath | None
    imgsz: Side | tuple[Side, Side] | None


class DataSection(Section):
    train_limit: PositiveInt | None
    val_limit: PositiveInt | None
    holdout: NonNegativeInt | None
    """Images kept out of training. None takes a tenth of the split, within a limit."""


class DemoData(DataSection):
    format: Literal["demo"]


class CocoData(DataSection):
    format: Literal["coco"]
    root: UserPath
    train_split: str
    val_split: str | None


class PathData(DataSection):
    format: Literal["yolo", "folder"]
    path: UserPath
    """A data.yaml; or a folder or list file of images without labels."""


class CalibrationData(DataSection):
    """The images of calibration.path: some calibrate, and the others are scored."""

    format: Literal["calibration"]


DataConfig = DemoData | CocoData | PathData | CalibrationData


class QatConfig(Section):
    regions: Annotated[list[Region], Field(min_length=1), AfterValidator(_in_network_order)]
    """What runs as INT8. The rest runs as FP16."""
    fp16_layers: list[str]
    """Convolutions to keep in FP16, by name, by their block's name or by shell pattern."""
    quantize_adds: bool
    """Whether training rounds the residual adds. The NPU rounds them either way."""
    activations: Literal["asymmetric", "symmetric"]
    weights: Literal["per_channel", "per_tensor"]
    scale: Literal["learned", "ema", "fixed"]
    scale_lr: PositiveFloat
    """The peak rate for the logarithm of each learned scale."""
    scale_gradient: Literal["plain", "lsq"]
    widen: Annotated[float, Field(ge=1)]
    """Ranges start this many times as wide as calibrated."""
    narrow_until: Annotated[float, Field(gt=0, le=1)]
    """The share of all steps over which widened ranges narrow."""
    fold_bn: bool
    """Folds BN into the convolutions for good before training."""
    freeze_bn_at: Fraction | None
    """The share of all steps after which BN's statistics stay fixed. None is never."""
    bn_reestimation: bool
    """Rebase live BatchNorm's statistics before training, and re-estimate them when it freezes."""
    freeze_scale_at: Fraction | Literal["follow"] | None

    @property
    def scales_freeze_at(self) -> float | None:
        if self.freeze_scale_at != "follow":
            return self.freeze_scale_at
        # Scales that followed a BN frozen from the start would never train.
        return self.freeze_bn_at or None


class TrainConfig(Section):
    loss: Literal["distill", "detection", "both"]
    distill_weight: PositiveFloat
    """Multiplies the distillation loss where it is added to the detection loss."""
    epochs: NonNegativeInt
    max_steps: PositiveInt | None
    """Upper limit on the optimizer steps. All schedules span the limited run."""
    batch_size: PositiveInt
    accumulate_batches: Annotated[PositiveInt, BeforeValidator(lambda n: 1 if n is None else n)]
    """Batches whose gradients are averaged for one optimizer step."""
    lr: PositiveFloat
    """The peak rate."""
    weight_lr_per_step: PositiveFloat | None
    """A layer's weights train at lr * this * its median INT8 step. None trains them at lr."""
    optimizer: Literal["adamw", "sgd"]
    weight_decay: NonNegativeFloat
    """On convolution weights only."""
    warmup: Annotated[float, Field(ge=0, lt=1)]
    """The share of all steps over which the rates rise."""
    decay: Literal["cosine", "linear", "constant"]
    gradient_clip_norm: PositiveFloat | None
    """Maximum L2 norm of the gradient of all parameters together."""
    ema_decay: Annotated[Fraction | None, AfterValidator(lambda d: None if d in (0, 1) else d)]
    """Decay of the exponential moving average of weights and scales that is exported."""
    ema_warmup_steps: PositiveInt | None
    """Time constant with which the decay rises from 0, as `tau` in ultralytics' ModelEMA."""
    mosaic: Fraction
    """The share of images that are mosaics, until mosaic closes."""
    close_mosaic: NonNegativeInt | Literal["all"]
    """The last epochs, without mosaic."""
    precision: Literal["auto", "float32", "bfloat16", "float16"]
    """Of the convolutions. auto chooses by the hardware and by whether kernels are fused."""
    holdout_checks: NonNegativeInt
    """How often the holdout is scored during training, besides once before it."""
    early_stop_checks: PositiveInt | None
    """Stop after this many consecutive holdout checks without improvement."""
    keep: Literal["last", "best"]
    """Which weights to export: the last, or those of the best holdout check."""
    resume: UserPath | None

    def count_mosaic_epochs(self, epoch_count: int) -> int:
        return 0 if self.close_mosaic == "all" else max(epoch_count - self.close_mosaic, 0)


class AugmentConfig(Section):
    """Names and meanings are those of ultralytics' trainer."""

    hsv_h: Fraction
    hsv_s: Fraction
    hsv_v: Fraction
    scale: Annotated[float, Field(ge=0, lt=1)]
    translate: Fraction
    affine_mosaic_only: bool
    """Apply `scale` and `translate` to mosaics alone, so that they end when mosaic closes."""
    fliplr: Fraction
    flipud: Fraction


class CalibrationConfig(Section):
    source: Literal["train", "val", "folder"]
    path: UserPath | None
    images: PositiveInt
    method: Literal["sensitivity", "mse", "minmax"]
    """Chooses activation ranges by their effect on the outputs, by squared error, or to fit all."""
    rounding: Literal["compensated", "nearest"]
    """compensated rounds each layer's weights so that their errors cancel on these images."""


class ExportConfig(Section):
    route: Literal["qdq", "requantize"]
    """qdq puts the trained scales into the .rknn; requantize lets the toolkit calibrate again."""
    outputs: Layout = "six"
    """Box logits and scores by stride; with their sums, as in Rockchip's zoo; or all decoded."""


class RknnConfig(Section):
    target: str
    version: Literal["2.3.2", "2.5.0"]
    algorithm: Algorithm
    """The toolkit's own calibration, for the PTQ baseline and for export.route=requantize."""
    optimization_level: Literal[0, 1, 2, 3]
    python: UserPath | None
    """An interpreter that has the toolkit. None makes an environment in the cache."""
    timeout_s: PositiveFloat
    """The longest wait for one answer from the toolkit."""


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None
    group: str | None
    """None groups the jobs of a sweep by the sweep's folder."""
    images: NonNegativeInt
    """How many scored images to log with their float and INT8 boxes."""
    artifact: bool
    """Whether to log the .rknn file."""


class Claim(Section):
    """A figure from elsewhere, for reports to set beside the measured one."""

    setting: str
    claimed: float
    unit: Literal["mAP", "MB", "ms", "cosine"] = "mAP"
    label: str | None = None
    """The label of the run that tests it. None for a claim that no run can test."""
    stage: Literal["rknn", "rknn_ptq"] = "rknn"
    minus: str | None = None
    """For a claimed difference, the label of the run to subtract."""
    layer: str | None = None
    """For a claimed cosine similarity, the convolution whose output is compared with float's."""


class ReportConfig(Section):
    confidence: Annotated[float, Field(ge=0.001, le=1)]
    """The threshold that will be deployed, at which precision and recall are given."""
    label: str | None
    """The run's name in reports. None names it by the keys that vary."""
    claims: list[Claim]


class RunConfig(Section):
    stop_after: Literal["export"] | None
    device: Literal["auto", "cpu", "cuda"]
    devices: PositiveInt = 1
    """How many GPUs, or CPU processes, share each batch."""
    workers: NonNegativeInt | None
    """Processes that load training images. None takes 0 on a CPU and up to 8 beside a GPU."""
    compile: Literal["auto"] | bool = "auto"
    """Whether training uses fused kernels. auto does so in runs long enough to repay compiling."""


class Config(Section):
    model: ModelConfig
    data: Annotated[DataConfig, Field(discriminator="format")]
    qat: QatConfig
    train: TrainConfig
    augment: AugmentConfig
    teacher: TeacherConfig
    calibration: CalibrationConfig
    export: ExportConfig
    rknn: RknnConfig
    wandb: WandbConfig
    report: ReportConfig
    run: RunConfig
    control: Control | None
    """Runs a control for the rest of the config, in place of QAT."""
    seed: NonNegativeInt

    @property
    def converts(self) -> bool:
        return self.run.stop_after != "export"

    @property
    def trains(self) -> bool:
        return self.train.epochs > 0 and self.control in (None, "float_training")

    @property
    def fake_quantizes(self) -> bool:
        return self.control in (None, "calibration")

    @property
    def converts_the_checkpoint(self) -> bool:
        """Whether the float model goes to the toolkit as it is."""
        return self.control in ("fp16", "kl_divergence", "mmse", "single_output")

    @property
    def toolkit_algorithm(self) -> Algorithm | None:
        """How the toolkit chooses the scales of the run's own .rknn, if it does."""
        if self.control in ("kl_divergence", "mmse"):
            return self.control
        requantizes = self.fake_quantizes and self.export.route == "requantize"
        is_ptq_control = self.control in ("float_training", "single_output")
        return self.rknn.algorithm if requantizes or is_ptq_control else None

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def parse_config(values: Mapping[str, Any]) -> Config:
    return parse(Config, values)


def parse[S: Section](schema: type[S], values: Mapping[str, Any]) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            # Under `data`, the second part is the format and not a key.
            key = ".".join(path[:3:2] if path[:1] == ["data"] else path[:2])
            value = problem["input"]
            given = key if isinstance(value, dict) else f"{key}={shown(value)}"
            problems.setdefault(given, []).append(problem["msg"])
        lines = [f"{key}: {'; or '.join(said)}" for key, said in problems.items()]
        raise RkqatError("\n".join(lines)) from error


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys, the way they are typed on the command line."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def recipe(plain: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys of a plain config that can change a result, but for the seed.

    Paths are left out: it is the content of the files that counts.
    """
    ignored = (*BOOKKEEPING, *PATHS, "seed")
    return {key: value for key, value in flatten(plain).items() if not key.startswith(ignored)}


def shown(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
