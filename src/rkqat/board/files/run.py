from pathlib import Path

from runner.commands import main

main(Path(__file__).resolve().parent)
