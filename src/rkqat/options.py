"""The KEY=VALUE options of the commands that look at a finished run."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from rkqat.config import Section, UserPath, parse
from rkqat.errors import RkqatError


class AnalyzeOptions(Section):
    budget: Annotated[float, Field(ge=0, le=100)] = Field(
        1.5, description="the disagreement with float to get down to, in points (default 1.5)"
    )
    images: PositiveInt = Field(
        100, description="how many unscored images the layers are judged on (default 100)"
    )


class PredictOptions(Section):
    backend: Literal["simulator", "pytorch", "onnx"] | None = Field(
        None, description="simulator (default), pytorch or onnx: where the INT8 model runs"
    )
    confidence: Annotated[float, Field(ge=0.001, le=1)] | None = Field(
        None, description="the lowest score to keep (default: the run's report.confidence)"
    )
    output: UserPath | None = Field(
        None, description="an empty or new folder (default: RUN/predictions/NUMBER)"
    )


def described(schema: type[Section]) -> str:
    lines = [f"  {key + '=':<13}{field.description}" for key, field in schema.model_fields.items()]
    moved = "The run's own paths can be given too, where files moved: model.weights=, data.root=."
    return "\n".join(["keys:", *lines, "", moved])


def split_options[S: Section](schema: type[S], settings: Sequence[str]) -> tuple[S, dict[str, Any]]:
    """The command's own options, and the dotted keys that are meant for the run's config."""
    values: dict[str, Any] = {}
    for setting in settings:
        key, is_pair, value = setting.partition("=")
        if not is_pair:
            raise RkqatError(f"{setting} is not KEY=VALUE.")
        # Hydra wants quotes around some paths, so users may bring them here.
        values[key] = None if value == "null" else value.strip("'\"")
    dotted = {key: values.pop(key) for key in list(values) if "." in key}
    return parse(schema, values), dotted
