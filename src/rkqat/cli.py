"""`rkqat train` and `rkqat convert`, through Hydra. Only this module sees a DictConfig.

Modules that import torch or matplotlib are imported where they are used, as that takes seconds.
"""

import argparse
import itertools
import logging
import signal
import sys
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rkqat.commands import report
from rkqat.config import Config, flatten, parse_config
from rkqat.errors import RkqatError
from rkqat.overrides import readable
from rkqat.reporting.results import RESULTS
from rkqat.resuming import resumed_config
from rkqat.rules import check_rules
from rkqat.sweeps import check_sweep

log = logging.getLogger(__name__)
FAILED = ".failed"
"""A file in a sweep's folder, since a launcher may run the jobs on other machines."""
GROUP_KEYS = {"model": "model.name", "data": "data.format"}


def _run_folder(resume: str | None, otherwise: str) -> str:
    return str(Path(str(resume)).expanduser()) if _is_run(resume) else otherwise


def _is_run(folder: str | None) -> bool:
    return folder is not None and Path(str(folder), RESULTS).expanduser().is_file()


OmegaConf.register_new_resolver("run_folder", _run_folder, replace=True)
OmegaConf.register_new_resolver(
    "unless_run", lambda folder, value: None if _is_run(folder) else value, replace=True
)
OmegaConf.register_new_resolver("share", lambda share, whole: round(share * whole), replace=True)


def train(config_name: str = "config") -> None:
    sys.argv[1:] = map(readable, sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Hydra 1.3 gives argparse a help text that is no string, which this check refuses.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        hydra.main("pkg://rkqat.conf", config_name, version_base="1.3")(_job)()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _job(composed: DictConfig) -> None:
    """Hydra would keep a job's error until the sweep ends, and then show only the first."""
    launch = HydraConfig.get()
    sweep = Path(launch.sweep.dir).absolute() if launch.mode == RunMode.MULTIRUN else None
    try:
        config = typed_config(composed, list(launch.overrides.task))

        from rkqat.pipeline import run_experiment

        run_experiment(config, folder := Path(launch.runtime.output_dir), sweep)
        if not sweep:
            report([folder], quiet=True)
        return
    except (RkqatError, OSError) as error:
        log.error("Error: %s", error)
    except Exception:
        log.exception("The run failed unexpectedly.")
    if not sweep:
        sys.exit(1)
    (sweep / FAILED).touch()


class SweepHooks(Callback):
    """Hydra turns a callback's exception into a warning, so these exit."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        def configure(overrides: list[str]) -> Config:
            try:
                return typed_config(hydra.compose(kwargs["config_name"], overrides), overrides)
            except HydraException as error:
                raise RkqatError(str(error)) from error

        try:
            check_sweep(sweep_jobs(config), configure)
        except RkqatError as error:
            sys.exit(f"Error: {error}")
        Path(config.hydra.sweep.dir, FAILED).unlink(missing_ok=True)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        sweep = Path(config.hydra.sweep.dir)
        try:
            report([sweep])
        except (RkqatError, OSError) as error:
            sys.exit(f"Error: {error}")
        if (sweep / FAILED).exists():
            (sweep / FAILED).unlink()
            sys.exit(1)


def sweep_jobs(config: DictConfig) -> list[list[str]]:
    """Each job's overrides, as Hydra's basic sweeper will list them."""
    presets = [
        f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()
    ]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    choices = {}
    for override in parser.parse_overrides([*presets, *config.hydra.overrides.task]):
        key = override.get_key_element()
        if override.is_discrete_sweep():
            choices[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        elif not override.is_sweep_override():
            choices[key] = [f"{key}={override.get_value_element_as_str()}"]
    return [list(overrides) for overrides in itertools.product(*choices.values())]


def config_from(*overrides: str, config_name: str = "config") -> Config:
    """The config that train.py would run with these arguments."""
    with hydra.initialize_config_module("rkqat.conf", version_base="1.3"):
        return typed_config(hydra.compose(config_name, list(overrides)), list(overrides))


def typed_config(composed: DictConfig, overrides: list[str]) -> Config:
    try:
        if composed.train.resume is None and (missing := OmegaConf.missing_keys(composed)):
            raise RkqatError(f"Give a value for {', '.join(sorted(missing))}, as KEY=VALUE.")
        values = _with_nulls(cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True)))
    except OmegaConfBaseException as error:
        raise RkqatError(str(error)) from error
    if (run := values["train"]["resume"]) is None:
        check_rules(config := parse_config(values))
    else:
        typed = {override.partition("=")[0].lstrip("+") for override in overrides}
        if overlays := typed & {"experiment", "variant"}:
            raise RkqatError(
                f"A resumed run keeps its stored config, so {min(overlays)}= would have no effect. "
                "Give the keys to change one by one."
            )
        keys = {GROUP_KEYS.get(key, key) for key in typed} | {"train.resume"}
        given = {key: value for key, value in flatten(values).items() if key in keys}
        config = resumed_config(Path(str(run)).expanduser(), given)
        check_rules(config, given)
    return config


def _with_nulls(values: Any) -> Any:
    """A W&B agent writes null as None."""
    if isinstance(values, dict):
        return {key: _with_nulls(value) for key, value in values.items()}
    return None if values == "None" else values
