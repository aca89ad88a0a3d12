"""Runs a command on the null GPU."""

import argparse
import os
import sys

from . import environment, H100_BYTES


def has_card() -> bool:
    import torch

    return torch.cuda.is_available()


parser = argparse.ArgumentParser(prog="python -m null_gpu", description=__doc__)
parser.add_argument(
    "--bytes",
    type=float,
    default=H100_BYTES,
    help="a card's memory, of which the context takes 600 MB",
)
parser.add_argument("--count", type=int, choices=range(1, 9), default=1, help="cards")
parser.add_argument("--unless-there-is-a-card", action="store_true")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
if not (given.unless_there_is_a_card and has_card()):
    print("Running on the null GPU.", file=sys.stderr)
    os.environ.update(environment(given.bytes, given.count))
os.execvp(given.program, [given.program, *given.arguments])
