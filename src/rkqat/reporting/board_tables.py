"""What a deploy folder's runners measured on a board."""

from pathlib import Path

from rkqat.errors import RkqatError
from rkqat.reporting.cells import Cell, Number, Table
from rkqat.reporting.results import DEPLOY
from rkqat.reporting.runs import Run
from rkqat.storage import file_digest, read_json

FIGURES = {
    "frames": "Frames",
    "inference_ms": "Runtime, ms",
    "frame_ms": "Frame, ms",
    "frame_p95_ms": "Frame p95, ms",
    "fps": "FPS",
    "peak_memory_mb": "Process, MB",
    "model_memory_mb": "NPU, MB",
}


def board_table(runs: list[Run]) -> tuple[Table, list[str]]:
    """And a note on each file that is left out."""
    rows, notes = [], []
    for run in runs:
        for path in sorted((run.folder / DEPLOY).glob("board*.json")):
            try:
                rows.append(_row(run, path))
            except RkqatError as error:
                notes.append(f"{run.name}/{DEPLOY}/{path.name} is left out. {error}")
    header = ["Run", "Board", "Runner", "librknnrt", *FIGURES.values(), "Against the simulator"]
    return Table("Measured on a board", header, rows), notes


def _row(run: Run, path: Path) -> list[Cell]:
    record = read_json(path)
    try:
        if record["sha256"] != file_digest(run.folder / run.document["artifacts"]["rknn"]):
            raise RkqatError("It was measured with another .rknn than this run's.")
        checks = [each["passed"] for each in record.get("references", [])]
        return [
            run.name,
            *(str(record[key]) for key in ("board", "runner", "runtime_version")),
            *(
                Number(float(record[key]) if key in record else None, int(key != "frames"))
                for key in FIGURES
            ),
            ("agrees" if all(checks) else "differs") if checks else "not checked",
        ]
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise RkqatError(f"It, or the run's .rknn, cannot be read: {error!r}") from error
