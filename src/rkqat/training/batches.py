"""Training batches. An epoch's contents depend only on the seed and its number."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rkqat.config import AugmentConfig
from rkqat.data.images import read_image
from rkqat.data.samples import Id, Sample, Size
from rkqat.detector.augmentation import Augmenter, Labelled
from rkqat.job import Job
from rkqat.training.signals import outlast_the_signal

Batch = dict[str, Tensor]
"""Ultralytics' layout: img (uint8 RGB), and for each box its batch_idx, cls and bboxes.
pseudo_labels holds the teacher's boxes, as `PseudoLabelLoss` takes them."""
LABEL = -1
"""In place of a confidence, marks a box that is a label and not a teacher's detection."""


class Share(NamedTuple):
    """What one process has still to load of an epoch."""

    batches_done: int = 0
    rank: int = 0
    ranks: int = 1


WHOLE = Share()


@dataclass(frozen=True)
class Epoch(Dataset[Labelled]):
    samples: Sequence[Sample]
    classes: Mapping[int, int]
    """The model's class index by category id."""
    size: Size
    seed: int
    number: int
    mosaic: float
    """The share of images that are mosaics."""
    augment: AugmentConfig
    pseudo_labels: Mapping[Id, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Labelled:
        augmenter = Augmenter(self._load_sample, len(self), self.size, self.augment, self.mosaic)
        rng = np.random.default_rng([self.seed, self.number, index])
        return augmenter.augment_sample(index, rng)

    def _load_sample(self, index: int) -> Labelled:
        """Each box's attributes are its class index and its confidence, or LABEL."""
        sample = self.samples[index]
        labels = [
            [*box.xywh, self.classes[box.category], LABEL]
            for box in sample.boxes
            if not box.crowd and box.category in self.classes
        ]
        pseudo_labels = self.pseudo_labels.get(sample.id, ())
        rows = np.array([*labels, *pseudo_labels], np.float32).reshape(-1, 6)
        rows[:, 2:4] += rows[:, :2]
        return read_image(sample), rows[:, :4], rows[:, 4:]

    def loader(
        self, batch_size: int, workers: int = 0, pinned: bool = False, share: Share = WHOLE
    ) -> DataLoader:
        order = np.random.default_rng([self.seed, self.number]).permutation(len(self)).tolist()
        batches = [*map(list, batched(order, batch_size, strict=False))]
        return DataLoader(
            self,
            batch_sampler=_SharedBatches(batches, share),
            num_workers=workers,
            # Python's default, a fork server, would import torch anew for each epoch.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=outlast_the_signal,
            collate_fn=_collate,
            pin_memory=pinned,
        )


@dataclass(frozen=True)
class _SharedBatches:
    batches: list[list[int]]
    share: Share

    def __len__(self) -> int:
        """With those that are done, which Lightning counts too."""
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        done, rank, ranks = self.share
        # A last batch with too few images repeats one, since every rank must take the step.
        return (batch[rank::ranks] or batch[:1] for batch in self.batches[done:])


def create_epoch(job: Job, index: int) -> Epoch:
    config = job.config
    mosaic = config.train.mosaic if index < job.schedule.mosaic_epochs else 0
    return Epoch(
        job.splits.train, job.classes, job.size, config.seed, index, mosaic, config.augment,
        job.pseudo_labels,
    )  # fmt: skip


def _collate(items: list[Labelled]) -> Batch:
    images, boxes, attributes = zip(*items, strict=True)
    height, width = images[0].shape[:2]
    corners = np.concatenate(boxes) / (width, height, width, height)
    centred = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    image_indices = np.repeat(np.arange(len(items)), [len(each) for each in boxes])
    rows = torch.from_numpy(np.column_stack([image_indices, np.concatenate(attributes), centred]))
    is_label = rows[:, 2] == LABEL
    labels = rows[is_label].float()
    return {
        "img": torch.from_numpy(np.stack(images)),
        "batch_idx": labels[:, 0].long(),
        "cls": labels[:, 1].contiguous(),
        "bboxes": labels[:, 3:].contiguous(),
        "pseudo_labels": rows[~is_label].float(),
    }
