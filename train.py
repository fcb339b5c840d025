"""Runs one experiment, or a sweep with -m. Try `python train.py --help`."""

from rkqat.cli import train

if __name__ == "__main__":
    train()
