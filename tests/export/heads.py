"""Exports a YOLOv8 with the heads that other people's scripts give it."""

import torch
from torch import nn

from rkqat.detector.model import logits_by_stride

SIZE = 192, 256


def flat(levels):
    return torch.cat([level.flatten(2) for level in levels], 2)


def pixel_boxes(logits, levels):
    distances = torch.arange(16.0) @ logits.unflatten(1, (4, 16)).softmax(2)
    centres, strides = [], []
    for height, width in (map(int, level.shape[2:]) for level in levels):
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres.append(torch.stack([columns, rows]).flatten(1) + 0.5)
        strides.append(torch.full([height * width], SIZE[0] / height))
    before, after = distances[:, :2], distances[:, 2:]
    centres = torch.cat(centres, 1) + (after - before) / 2
    return torch.cat([centres, before + after], 1) * torch.cat(strides)


def joined_by_stride(boxes, scores):
    return [torch.cat(pair, 1) for pair in zip(boxes, scores, strict=True)]


def as_in_8_0(boxes, scores):
    both = flat(joined_by_stride(boxes, scores))
    return torch.cat([pixel_boxes(both[:, :64], boxes), both[:, 64:].sigmoid()], 1)


def in_two(boxes, scores):
    return pixel_boxes(flat(boxes), boxes), flat(scores).sigmoid()


def in_fractions(boxes, scores):
    pixels, confidences = in_two(boxes, scores)
    return pixels / torch.tensor(SIZE[::-1] * 2)[:, None], confidences


def with_a_temperature(boxes, scores):
    return torch.cat(in_two(boxes, [each * 1.1 for each in scores]), 1)


def as_in_the_zoo(boxes, scores):
    scores = [each.sigmoid() for each in scores]
    sums = [each.sum(1, keepdim=True).clamp(0, 1) for each in scores]
    return [each for level in zip(boxes, scores, sums, strict=True) for each in level]


def export(model, head, path):
    class Exported(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.model

        def forward(self, images):
            logits = logits_by_stride(self.model, images)
            return head(logits[::2], logits[1::2])

    example = torch.zeros(1, 3, *SIZE)
    torch.onnx.export(Exported().eval(), example, path, opset_version=13, dynamo=False)
    return path
