import numpy as np

from rkqat.data.demo import demo_root
from rkqat.evaluation.backends import Backend
from tests.support import small_job


def paths(samples):
    return {sample.path for sample in samples}


def test_calibration_comes_from_the_training_split_by_default(demo_job):
    splits = demo_job.splits
    assert [len(part) for part in vars(splits).values()] == [20, 4, 12, 8]
    assert paths(splits.calibration) <= paths(splits.train)
    assert not paths(splits.train) & paths(splits.holdout + splits.scored)


def test_the_other_calibration_sources(tmp_path):
    from_val = small_job("calibration.source=val").splits.calibration
    assert {sample.path.parent.name for sample in from_val} == {"val"}
    listed = sorted(demo_root().glob("val/*"))[:3]
    (tmp_path / "site.txt").write_text("\n".join(map(str, listed)))
    job = small_job("calibration.source=folder", f"calibration.path={tmp_path / 'site.txt'}")
    assert paths(job.splits.calibration) == set(listed)


def test_calibration_images_are_what_inference_sees():
    job = small_job("calibration.source=val", "calibration.images=12", "data.val_limit=null")
    seen = []

    def predict(images):
        for image in images:
            seen.append(image)
            yield [np.zeros((4, 1, 1))] * 6

    job.evaluator.detect(Backend(predict, job.network_head, "here"), "spy")
    for image in job.calibration_images():
        assert any(np.array_equal(image, other) for other in seen)


def test_the_seed_does_not_change_which_images_are_used(demo_job):
    assert small_job("seed=5").splits == demo_job.splits


def test_without_a_validation_split_the_holdout_is_scored():
    splits = small_job("data=folder", f"data.path={demo_root() / 'val'}").splits
    assert splits.scored == splits.holdout
    assert not paths(splits.scored) & paths(splits.train + splits.calibration)
