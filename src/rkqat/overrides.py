"""Quoting for Hydra, whose grammar takes few characters unquoted, and for the shell."""

import shlex
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rkqat.config import PATHS

TEXT_KEYS = (
    *PATHS, "train.resume", "rknn.python", "report.label", "hydra.run.dir", "hydra.sweep.dir",
)  # fmt: skip


def readable(argument: str) -> str:
    """Quotes a path that Hydra would not read, such as `数据/data.yaml` or `best (1).pt`."""
    key, _, value = argument.partition("=")
    if key not in TEXT_KEYS:
        return argument
    try:
        is_split = OverridesParser.create().parse_override(argument).is_sweep_override()
        if not (is_split and Path(value).exists()):
            return argument
    except HydraException:
        pass
    values = [value] if Path(value).exists() else value.split(",")
    return f"{key}={','.join(QuotedString(each, Quote.single).with_quotes() for each in values)}"


def resume_command(run: Path) -> str:
    return f"rkqat train {shlex.quote(f'train.resume={run}')}"
