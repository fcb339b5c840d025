import numpy as np
import pytest

from rkqat.evaluation.coco_scores import SMALL, CocoScores
from rkqat.evaluation.matches import resample_weights

IMAGES, CATEGORIES = 12, [3, 5, 8, 9]


def scene(seed):
    """Objects of all sizes, some of them crowds, with loose, missing and false detections."""
    rng = np.random.default_rng(seed)
    truth, detections = [], []
    for image in range(IMAGES):
        for _ in range(rng.integers(0, 6)):
            bbox = np.r_[rng.uniform(0, 200, 2), rng.uniform(10, 60, 2)]
            where = {
                "image_id": image,
                "category_id": int(rng.choice([3, 5, 8], p=[0.6, 0.35, 0.05])),
            }
            truth.append(where | {"bbox": bbox.tolist(), "iscrowd": int(rng.random() < 0.1)})
            for _ in range(rng.integers(0, 4)):
                loose = bbox * rng.normal(1, 0.04, 4)
                detections.append(where | {"bbox": loose.tolist(), "score": rng.random()})
        stray = {"image_id": image, "category_id": int(rng.choice(CATEGORIES))}
        detections.append(stray | {"bbox": [5, 5, 20, 20], "score": rng.random()})
    return detections, truth


@pytest.mark.parametrize("seed", range(6))
def test_a_resample_scores_what_pycocotools_gives_for_copies_of_its_images(seed):
    detections, truth = scene(seed)
    weights = np.c_[np.ones(IMAGES, np.float32), resample_weights(IMAGES)[:, :5]]
    scores = CocoScores(detections, truth, range(IMAGES), CATEGORIES)
    ours = np.c_[scores.resampled(weights), scores.resampled(weights, SMALL)]
    for counts, figures in zip(weights.T.astype(int), ours, strict=True):
        drawn = np.repeat(range(IMAGES), counts)
        copies = (
            [
                r | {"image_id": n}
                for n, id in enumerate(drawn)
                for r in records
                if r["image_id"] == id
            ]
            for records in (detections, truth)
        )
        expected = CocoScores(*copies, range(IMAGES), CATEGORIES).summary_by_pycocotools()
        assert figures.tolist() == pytest.approx([expected["map"], expected["map_small"]], abs=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_hotcoco_equals_pycocotools_also_on_tied_scores_and_text_ids(seed):
    detections, truth = (
        [each | {"image_id": f"image {each['image_id']}"} for each in part] for part in scene(seed)
    )
    tied = [each | {"score": round(each["score"], 1)} for each in detections]
    scores = CocoScores(tied, truth, [f"image {n}" for n in range(IMAGES)], CATEGORIES)
    assert scores.summary() == pytest.approx(scores.summary_by_pycocotools(), abs=1e-12)
    assert 0 < scores.summary()["map"] < 1


def test_every_run_draws_the_same_resamples():
    weights = resample_weights(6)
    assert (weights.sum(0) == 6).all()
    # Stored runs pair with new ones only as long as these never change.
    assert weights[:, :2].T.tolist() == [[1, 1, 1, 1, 1, 1], [1, 1, 2, 2, 0, 0]]


def test_figures_by_class_at_a_confidence():
    def box(x, **more):
        return {"image_id": 0, "category_id": 3, "bbox": [x, 0, 10, 10], **more}

    truth = [box(0), box(20), box(40), box(60, iscrowd=1)]
    found = [box(0, score=0.9), box(60, score=0.8), box(90, score=0.6), box(20, score=0.3)]
    figures = CocoScores(found, truth, [0], [3]).by_category(0.5)[3]
    ap = (34 * 1 + 33 * 2 / 3) / 101
    assert figures == {"ap": pytest.approx(ap), "objects": 3, "detected": 2, "correct": 1}
