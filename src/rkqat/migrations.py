"""Config keys that were added after the first release, and their values in older stored runs."""

from collections.abc import Mapping
from typing import Any

from rkqat.config import AFTER_TRAINING, Config, flatten, recipe
from rkqat.storage import digest


def get_legacy_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """For each added key, the value that reproduces a run stored without it.

    `config` is a plain config. The values must depend only on keys of the first release.
    """
    values = flatten(config)
    trains = values["train.epochs"] > 0
    has_live_bn = trains and values["qat.freeze_bn_at"] != 0
    close_mosaic = values["train.close_mosaic"]
    has_mosaic = (
        close_mosaic != "all"
        and values["train.epochs"] > close_mosaic
        and values["train.mosaic"] > 0
    )
    return {
        "export.outputs": "six",
        "model.names": None,
        "run.devices": 1,
        "qat.bn_reestimation": not has_live_bn,
        "train.max_steps": None,
        "train.accumulate_batches": 1,
        "train.gradient_clip_norm": None,
        "train.ema_decay": None,
        "train.ema_warmup_steps": None,
        "train.early_stop_checks": None,
        "augment.hsv_h": 0.0,
        "augment.hsv_s": 0.0,
        "augment.hsv_v": 0.0,
        "augment.scale": 0.5 if has_mosaic else 0.0,
        "augment.translate": 0.1 if has_mosaic else 0.0,
        "augment.affine_mosaic_only": has_mosaic,
        "augment.fliplr": 0.5,
        "augment.flipud": 0.0,
        "teacher.name": None,
        "teacher.weights": None,
        "teacher.imgsz": None,
    }


def migrate_config(config: dict[str, Any]) -> None:
    """Add the missing keys to a stored plain config, in place."""
    for key, value in get_legacy_values(config).items():
        section, name = key.split(".")
        config.setdefault(section, {}).setdefault(name, value)


def compute_settings_digest(config: Config) -> str:
    """Digest of the settings that training depends on.

    An added key counts only if it differs from its legacy value, so adding a key leaves the digest
    of every stored checkpoint unchanged.
    """
    plain = config.plain()
    legacy_values = get_legacy_values(plain)
    settings = {
        key: value
        for key, value in recipe(plain).items()
        if not key.startswith(AFTER_TRAINING)
        and (key not in legacy_values or value != legacy_values[key])
    }
    return digest(settings, config.seed)
