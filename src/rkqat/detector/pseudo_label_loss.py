"""The detection loss against a teacher's detections, with their confidences as soft targets."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from rkqat.board.decode import IOU
from rkqat.detector.library import bbox_iou
from rkqat.detector.loss import DetectionLoss
from rkqat.detector.model import Detector


class PseudoLabelLoss:
    def __init__(self, detector: Detector, classes: Collection[int], device: torch.device) -> None:
        self.detection_loss = DetectionLoss(detector, classes, device)
        self.assigner = self.detection_loss.criterion.assigner
        self.detection_loss.criterion.assigner = self._assign_soft_targets

    def __call__(self, logits: list[Tensor], pseudo_labels: Tensor) -> Tensor:
        """`pseudo_labels` has rows of image index, class index, confidence and normalized xywh."""
        # The criterion pads one value for each box, so it gets row numbers. Row 0 is the padding.
        self.attributes = torch.cat([pseudo_labels.new_zeros(1, 2), pseudo_labels[:, 1:3]])
        row_numbers = torch.arange(1, len(self.attributes)).to(pseudo_labels)
        batch = {
            "batch_idx": pseudo_labels[:, 0],
            "cls": row_numbers,
            "bboxes": pseudo_labels[:, 3:],
        }
        return self.detection_loss(logits, batch)

    def _assign_soft_targets(
        self,
        scores: Tensor,
        boxes: Tensor,
        anchors: Tensor,
        row_numbers: Tensor,
        teacher_boxes: Tensor,
        is_valid: Tensor,
    ) -> tuple[Any, ...]:
        """Detections that overlap are one object, with a confidence for each of their classes."""
        if not teacher_boxes.shape[1]:
            return self.assigner(scores, boxes, anchors, row_numbers, teacher_boxes, is_valid)
        classes, confidences = self.attributes[row_numbers[..., 0].long()].unbind(2)
        iou = bbox_iou(teacher_boxes[:, :, None], teacher_boxes[:, None], xywh=False)[..., 0]
        nearby = (iou > IOU) * confidences[:, None]
        object_scores = scores.new_zeros(*confidences.shape, scores.shape[2]).scatter_reduce_(
            2, classes[:, None].long().expand_as(nearby), nearby, "amax"
        )
        is_object = is_valid * (confidences >= nearby.amax(2))[..., None]
        labels, target_boxes, target_scores, is_foreground, object_indices = self.assigner(
            scores, boxes, anchors, classes[..., None], teacher_boxes, is_object
        )
        assigned_scores = object_scores.take_along_dim(object_indices[..., None], 1)
        soft_scores = target_scores.sum(2, keepdim=True) * assigned_scores
        return labels, target_boxes, soft_scores, is_foreground, object_indices
