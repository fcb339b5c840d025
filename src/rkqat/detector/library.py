"""The one place that imports ultralytics, which reads its switches while it is imported."""

import os

# Torch must size its thread pool before ultralytics asks for a single thread.
import torch

from rkqat.storage import cache_root

torch.get_num_threads()
_restored = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "YOLO_CONFIG_DIR")}
os.environ.update(
    YOLO_OFFLINE="true",  # no DNS probe and no analytics
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=str(cache_root()),  # the user's own settings stay untouched
)
os.environ.setdefault("YOLO_VERBOSE", "false")
try:
    from ultralytics.data.augment import Mosaic, RandomHSV, RandomPerspective
    from ultralytics.nn.modules import Detect
    from ultralytics.nn.tasks import DetectionModel, torch_safe_load, yaml_model_load
    from ultralytics.utils import DEFAULT_CFG
    from ultralytics.utils.instance import Instances
    from ultralytics.utils.loss import v8DetectionLoss
    from ultralytics.utils.metrics import bbox_iou
finally:
    for _name, _value in _restored.items():
        if _value is None:
            os.environ.pop(_name, None)
        else:
            os.environ[_name] = _value

__all__ = [
    "DEFAULT_CFG",
    "Detect",
    "DetectionModel",
    "Instances",
    "Mosaic",
    "RandomHSV",
    "RandomPerspective",
    "bbox_iou",
    "torch_safe_load",
    "v8DetectionLoss",
    "yaml_model_load",
]
