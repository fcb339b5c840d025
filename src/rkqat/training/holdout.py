"""Scores networks on the holdout, and compares the trained one with its own calibration."""

import hashlib
from functools import cached_property
from typing import Any

from rkqat.evaluation.backends import in_pytorch
from rkqat.evaluation.coco_scores import Record, labels_of
from rkqat.evaluation.scores import estimate_disagreement, estimate_map
from rkqat.job import Job
from rkqat.quant.network import Network
from rkqat.reporting.estimates import Estimate
from rkqat.reporting.training_effect import choose_metrics, judge_changes
from rkqat.training.preparing import load_initial_network


class HoldoutScorer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.estimates_by_digest: dict[str, dict[str, Estimate]] = {}

    def score_network(self, network: Network) -> dict[str, Estimate]:
        """By metric name, without the metrics whose ground truth is empty."""
        if (key := _compute_network_digest(network)) not in self.estimates_by_digest:
            holdout, detections = self.job.holdout, self._detect_objects(network)
            labels = labels_of(holdout.samples)
            estimates = {"map": estimate_map(holdout.score_against(detections, labels))} | {
                metric: estimate_disagreement(holdout.score_agreement(detections, reference))
                for metric, reference in self._reference_detections.items()
            }
            self.estimates_by_digest[key] = {name: each for name, each in estimates.items() if each}
        return self.estimates_by_digest[key]

    def compare_with_initial(self, trained: Network) -> dict[str, Any]:
        """The `training.holdout` record of results.json."""
        before, after = map(self.score_network, (load_initial_network(self.job), trained))
        differences = {metric: after[metric] - before[metric] for metric in after}
        changes = {metric: [each.value, *each.interval] for metric, each in differences.items()}
        metrics = self._choose_metrics()
        return {
            "images": len(self.job.splits.holdout),
            "before": {metric: estimate.value for metric, estimate in before.items()},
            "after": {metric: estimate.value for metric, estimate in after.items()},
            "change": changes,
            "judged_by": metrics,
        } | judge_changes(changes, metrics)

    def _choose_metrics(self) -> list[str]:
        config, has_teacher = self.job.config, self.job.teacher is not None
        metrics = choose_metrics(has_teacher)
        if not config.fake_quantizes:  # it starts from a disagreement of 0
            return [metric for metric in metrics if metric != "disagreement"]
        if config.train.loss == "distill" and not has_teacher:
            # The float model is the target. A change in mAP around its own is rounding noise.
            return ["disagreement"]
        return metrics

    def _detect_objects(self, network: Network) -> list[Record]:
        return self.job.holdout.detect(in_pytorch(network, self.job.network_head), "holdout")

    @cached_property
    def _reference_detections(self) -> dict[str, list[Record]]:
        job = self.job
        references = {"disagreement": self._detect_objects(job.detector.network)}
        if job.teacher:
            references["teacher_disagreement"] = list(job.detect_with_teacher(job.splits.holdout))
        return references


def _compute_network_digest(network: Network) -> str:
    widening = [network.quantizer(name).widening for name in sorted(network.placement.adjustable)]
    hasher = hashlib.sha256(repr(widening).encode())
    for tensor in network.state_dict().values():
        hasher.update(tensor.cpu().numpy().tobytes())
    return hasher.hexdigest()
