"""The `rkqat` command. Each subcommand imports its own modules, as torch takes seconds."""

import argparse
import logging
import signal
import sys
from pathlib import Path

from rkqat.errors import RkqatError
from rkqat.options import AnalyzeOptions, PredictOptions, described, split_options
from rkqat.reporting.results import read_results

THROUGH_HYDRA = {"train": "config", "convert": "convert"}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in THROUGH_HYDRA:
        from rkqat.cli import train

        return train(THROUGH_HYDRA[sys.argv.pop(1)])
    arguments = _parser().parse_args()
    logging.getLogger("rkqat").addHandler(logging.StreamHandler())
    logging.getLogger("rkqat").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments.command == "report":
            report(arguments.folders, arguments.output)
        elif arguments.command == "analyze":
            _analyze(arguments.run, arguments.settings)
        else:
            _predict(arguments.run, arguments.inputs)
    except (RkqatError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rkqat", description="YOLOv8 QAT for Rockchip NPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", help="run an experiment, or a sweep with -m")
    commands.add_parser("convert", help="convert a .pt or an .onnx without training")
    analyzing = commands.add_parser(
        "analyze",
        help="find where a run lost accuracy, and which FP16 layers win it back",
        epilog=described(AnalyzeOptions),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    analyzing.add_argument("run", type=Path, metavar="RUN")
    analyzing.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE")
    predicting = commands.add_parser(
        "predict",
        help="draw a run's float and INT8 boxes side by side",
        usage="rkqat predict RUN IMAGES ... [KEY=VALUE ...]",
        epilog=described(PredictOptions),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    predicting.add_argument("run", type=Path, metavar="RUN")
    predicting.add_argument("inputs", nargs="+", metavar="IMAGES", help="files, folders or lists")
    reporting = commands.add_parser("report", help="compare runs in Markdown, CSV, LaTeX and HTML")
    reporting.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a sweep or a run")
    reporting.add_argument("--output", type=Path, help="where to write (default: DIR/report)")
    return parser


def report(folders: list[Path], output: Path | None = None, quiet: bool = False) -> None:
    from rkqat.reporting.report import write_report
    from rkqat.reporting.terminal import print_report

    written, page = write_report(folders, output or folders[0] / "report")
    if not quiet:
        print_report(written.tables, written.notes)
    print(f"{'report:':<12}{page.absolute()}")


def _analyze(folder: Path, settings: list[str]) -> None:
    options, given = split_options(AnalyzeOptions, settings)
    read_results(folder)  # fails before the slow imports

    from rkqat.analysis.analyze import analyze
    from rkqat.reporting.terminal import print_analysis
    from rkqat.stored import open_run

    print_analysis(analyze(open_run(folder, given), options))
    report([folder], quiet=True)


def _predict(folder: Path, inputs: list[str]) -> None:
    settings = [each for each in inputs if "=" in each and not Path(each).exists()]
    options, given = split_options(PredictOptions, settings)
    if not (images := [Path(each) for each in inputs if each not in settings]):
        raise RkqatError("Give images: files, folders or list files.")
    read_results(folder)  # fails before the slow imports

    from rkqat.predict import predict
    from rkqat.reporting.terminal import print_reconciliation
    from rkqat.stored import open_run

    document, path = predict(open_run(folder, given), images, options)
    print_reconciliation(document["reconciliation"])
    print(f"{'drawings:':<12}{path.parent.absolute()}\n{'boxes:':<12}{path.absolute()}")
