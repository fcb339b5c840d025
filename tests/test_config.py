import pytest

from rkqat.cli import config_from
from rkqat.config import flatten, recipe
from rkqat.errors import RkqatError
from rkqat.storage import write_json
from tests.support import ROOT, small_job


@pytest.mark.parametrize("name", [path.stem for path in ROOT.glob("conf/model/*.yaml")])
def test_every_model_config_composes(name):
    assert config_from(f"model={name}").model.name == name


def test_every_variant_composes_to_its_own_config():
    variants = [path.stem for path in ROOT.glob("conf/variant/*.yaml")]
    assert len({config_from(f"variant={name}").model_dump_json() for name in variants}) == len(
        variants
    )


def test_the_published_experiments_default_arm_has_the_default_recipe():
    data = "model=yolov8s", "data=coco", "data.root=x"
    arm = config_from("experiment=published_yolov8s", "variant=published/default_recipe", *data)
    assert recipe(arm.plain()) == recipe(config_from(*data).plain())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("qat.freeze_bn_at=80", "qat.freeze_bn_at=80: .*less than or equal to 1"),
        ("qat.regions=[tail]", "qat.regions=tail: .*'head'"),
        ("data.val_limit=0", "data.val_limit=0: "),
        ("+train.epoch=3", "train.epoch=3: Extra"),
        ("data=coco", "Give a value for data.root"),
        ("calibration.source=folder", "needs calibration.path"),
        ("data=folder data.path=x train.loss=both", "no labels"),
        ("export.route=requantize qat.regions=[neck]", "every layer INT8"),
        ("export.route=requantize qat.fp16_layers=[model.1]", "every layer INT8"),
        ("qat.widen=2 qat.freeze_bn_at=0.2", "would freeze at 0.2"),
        ("train.keep=best data.holdout=0", "needs data.holdout"),
        ("train.early_stop_checks=5", "train.holdout_checks above 6"),
        ("control=single_output export.outputs=nine", "its own output layout"),
    ],
)
def test_a_bad_config_names_the_key_and_the_cause(overrides, message):
    with pytest.raises(RkqatError, match=message):
        config_from(*overrides.split())


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    configs = config_from("data=coco", "data.root=x"), config_from("data=yolo", "data.path=x")
    keys = {key for config in configs for key in flatten(config.plain())}
    assert {key for key in keys if f"`{key}`" not in page} == {"model.name", "data.format"}


@pytest.mark.parametrize(
    ("idle", "because"),
    [
        ("qat.scale_lr=0.1", "qat.scale=ema"),
        ("qat.freeze_scale_at=0.5", "qat.scale=fixed"),
        ("qat.scale=ema", "qat.freeze_scale_at=0"),
        ("qat.scale_gradient=lsq", "train.optimizer=adamw"),
        ("qat.narrow_until=0.2", "qat.widen=1"),
        ("qat.freeze_bn_at=0.8", "qat.fold_bn=true"),
        ("qat.freeze_bn_at=null", "train.epochs=0"),
        ("train.lr=0.001", "train.epochs=0"),
        ("augment.scale=0.5", "train.epochs=0"),
        ("augment.affine_mosaic_only=true", "train.close_mosaic=0"),
        ("qat.bn_reestimation=false", "qat.freeze_bn_at=0"),
        ("train.ema_warmup_steps=2000", "train.ema_decay=1"),
        ("teacher.imgsz=640", "train.loss=detection"),
        ("train.distill_weight=2", "train.loss=distill"),
        ("train.mosaic=0.5", "train.close_mosaic=2"),
        ("train.holdout_checks=2", "data.holdout=0"),
        ("calibration.path=/site", "calibration.source=train"),
        ("rknn.version=2.5.0", "rknn.python=/bin/python"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(idle, because):
    config_from(because)
    with pytest.raises(RkqatError, match=f"^{idle} would have no effect"):
        config_from(idle, because)


def test_a_run_stored_with_earlier_defaults_resumes(tmp_path):
    stored = config_from("train.epochs=0").plain()
    stored["train"]["lr"], stored["qat"]["scale_lr"] = 1e-4, 5e-3
    document = {"format": 1, "status": "ok", "versions": {}, "stages": {}, "artifacts": {}}
    write_json(tmp_path / "results.json", document | {"config": stored})
    assert config_from(f"train.resume={tmp_path}").train.lr == 1e-4
    with pytest.raises(RkqatError, match="would have no effect"):
        config_from(f"train.resume={tmp_path}", "rknn.version=2.5.0", "rknn.python=/bin/python")


def test_closing_a_mosaic_that_never_opens_is_refused():
    with pytest.raises(RkqatError, match="close_mosaic=1 would have no effect"):
        config_from("train.close_mosaic=1", "train.mosaic=0")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("qat.fp16_layers=[model.99]", "'model.99' matches no convolution"),
        ("qat.fp16_layers=[model.22] qat.regions=[neck]", "matches no convolution"),
        ("qat.fp16_layers=['*']", "nothing in INT8"),
        ("qat.quantize_adds=false qat.regions=[neck,head]", "no effect"),
        ("train.precision=float16", "needs a GPU"),
    ],
)
def test_keys_that_do_not_suit_the_model_are_refused(overrides, message):
    with pytest.raises(RkqatError, match=message):
        small_job(*overrides.split())
