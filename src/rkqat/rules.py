"""Which combinations of keys are refused, and which are converted unlike they were trained."""

from collections.abc import Collection
from functools import cache
from importlib import resources
from typing import Any

import yaml

from rkqat.config import Config, flatten, shown
from rkqat.errors import RkqatError

UNFUSED_TARGETS = {"rv1103b", "rv1106b", "rv1126b"}
"""Their simulator rounds between a convolution and its activation at every optimization level."""
SCALE_SCHEDULE = ["qat.freeze_scale_at", "qat.widen", "qat.narrow_until"]
SCALE_LEARNING = ["qat.scale_lr", "qat.scale_gradient"]


@cache
def shipped_defaults() -> dict[str, Any]:
    """By dotted key, for the groups that have a default.yaml."""
    files = {
        group.name: group / "default.yaml" for group in resources.files("rkqat.conf").iterdir()
    }
    groups = {
        name: yaml.safe_load(file.read_text()) for name, file in files.items() if file.is_file()
    }
    return flatten(groups) | {"control": None}


def check_rules(config: Config, chosen: Collection[str] | None = None) -> None:
    """A control is held to the rules of the config that it is a control for.

    `chosen` limits which keys can be idle: a resumed run's others may be an earlier release's
    defaults.
    """
    values = flatten(config.plain())
    problems = [reason for applies, reason in _contradictions(config) if applies]
    idle = {
        key: reason
        for applies, reason, keys in reversed(_idle_keys(config))
        for key in keys
        if applies and values[key] != shipped_defaults()[key] and (chosen is None or key in chosen)
    }
    problems += [
        f"{key}={shown(values[key])} would have no effect: {why}." for key, why in idle.items()
    ]
    if problems:
        raise RkqatError("\n".join(problems))


def _contradictions(config: Config) -> list[tuple[bool, str]]:
    qat, train, calibration = config.qat, config.train, config.calibration
    keeps_fp16 = len(qat.regions) < 3 or bool(qat.fp16_layers)
    freeze = qat.scales_freeze_at
    return [
        (
            calibration.source == "folder" and calibration.path is None,
            "calibration.source=folder needs calibration.path, a folder or a list file.",
        ),
        (
            config.data.format == "calibration" and calibration.source != "folder",
            "Give images with calibration.source=folder calibration.path=FOLDER, or a data set "
            "with data=yolo, data=coco or data=folder.",
        ),
        (
            config.data.format in ("folder", "calibration") and train.loss != "distill",
            f"data={config.data.format} has no labels, so it needs train.loss=distill.",
        ),
        (
            config.export.outputs == "one" and config.toolkit_algorithm is not None,
            "export.outputs=one needs an FP16 tail, but the toolkit's own calibration makes every "
            "layer INT8, which rounds the scores to zero. Use export.route=qdq and no control.",
        ),
        (
            config.control == "single_output" and config.export.outputs != "six",
            "control=single_output has its own output layout. Leave out export.outputs.",
        ),
        (
            config.export.route == "requantize" and keeps_fp16,
            "export.route=requantize makes every layer INT8, so it cannot keep in FP16 what "
            "qat.regions and qat.fp16_layers ask for.",
        ),
        (
            qat.widen > 1 and freeze is not None and freeze < qat.narrow_until,
            f"The scales would freeze at {freeze}, before qat.narrow_until={qat.narrow_until}.",
        ),
        (
            config.trains and train.batch_size % config.run.devices > 0,
            f"The devices share each batch, so train.batch_size={train.batch_size} must be a "
            f"multiple of run.devices={config.run.devices}.",
        ),
        (
            train.keep == "best" and (train.holdout_checks == 0 or config.data.holdout == 0),
            "train.keep=best needs data.holdout and train.holdout_checks above 0.",
        ),
        (
            train.early_stop_checks is not None
            and (train.early_stop_checks + 1 >= train.holdout_checks or config.data.holdout == 0),
            f"train.early_stop_checks={train.early_stop_checks} needs data.holdout above 0 and "
            f"train.holdout_checks above {(train.early_stop_checks or 0) + 1}.",
        ),
    ]


def _idle_keys(config: Config) -> list[tuple[bool, str, list[str]]]:
    """When each group of keys does nothing, and why. The first reason that applies is given."""
    qat, train = config.qat, config.train
    augment = config.augment
    teacher_keys = [key for key in shipped_defaults() if key.startswith("teacher.")]
    training = [key for key in shipped_defaults() if key.startswith(("train.", "augment."))]
    training = [key for key in training if key not in ("train.epochs", "train.resume")]
    training += ["qat.scale", "qat.fold_bn", "qat.freeze_bn_at", *SCALE_SCHEDULE, *SCALE_LEARNING]
    training += ["qat.bn_reestimation", *teacher_keys]
    mosaic_epochs = train.count_mosaic_epochs(train.epochs)
    return [
        (train.epochs == 0, "train.epochs=0 trains nothing", training),
        (qat.scale != "learned", f"qat.scale={qat.scale} learns no scale", SCALE_LEARNING),
        (qat.scale == "fixed", "qat.scale=fixed never moves a scale", ["qat.freeze_scale_at"]),
        (qat.freeze_scale_at == 0, "the scales freeze at once", ["qat.scale", *SCALE_LEARNING]),
        (
            train.optimizer == "adamw",
            "AdamW cancels a constant factor on a gradient; use it with train.optimizer=sgd",
            ["qat.scale_gradient"],
        ),
        (qat.widen == 1, "qat.widen=1 leaves nothing to narrow", ["qat.narrow_until"]),
        (qat.fold_bn, "qat.fold_bn=true leaves no BN", ["qat.freeze_bn_at"]),
        (qat.freeze_bn_at == 0, "qat.freeze_bn_at=0 keeps BN frozen", ["qat.bn_reestimation"]),
        (train.ema_decay is None, "train.ema_decay=null disables EMA", ["train.ema_warmup_steps"]),
        (train.loss == "detection", "train.loss=detection uses no teacher", teacher_keys),
        (
            augment.scale == augment.translate == 0,
            "augment.scale and augment.translate are 0",
            ["augment.affine_mosaic_only"],
        ),
        (
            augment.affine_mosaic_only and mosaic_epochs * train.mosaic == 0,
            "augment.affine_mosaic_only=true, and no image is a mosaic",
            ["augment.scale", "augment.translate"],
        ),
        (train.loss != "both", "only train.loss=both weighs two losses", ["train.distill_weight"]),
        (train.mosaic == 0, "train.mosaic=0 makes no mosaic", ["train.close_mosaic"]),
        (
            mosaic_epochs == 0,
            "train.close_mosaic closes mosaic for every epoch",
            ["train.mosaic"],
        ),
        (config.data.holdout == 0, "data.holdout=0 holds nothing out", ["train.holdout_checks"]),
        (
            config.calibration.source != "folder",
            "only calibration.source=folder reads it",
            ["calibration.path"],
        ),
        (config.rknn.python is not None, "rknn.python brings its own toolkit", ["rknn.version"]),
    ]


def conversion_differences(config: Config) -> list[str]:
    """The ways in which the .rknn's arithmetic is not the one that was trained."""
    if not config.fake_quantizes:
        return []
    qat, rknn, requantizes = config.qat, config.rknn, config.export.route == "requantize"
    differences = [
        (requantizes, "the toolkit chose new scales"),
        (requantizes and qat.activations == "symmetric", "its activations are asymmetric"),
        (not qat.quantize_adds, "it rounds the residual adds"),
        (
            rknn.optimization_level < 3 or rknn.target in UNFUSED_TARGETS,
            "it also rounds before each activation",
        ),
    ]
    return [what for applies, what in differences if applies]
