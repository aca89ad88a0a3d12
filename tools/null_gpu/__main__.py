"""Runs a command on the null GPU."""

import argparse
import os
import sys

from . import environment, MODELS, VALUES


def has_card() -> bool:
    import torch

    return torch.cuda.is_available()


parser = argparse.ArgumentParser(prog="python -m null_gpu", description=__doc__)
parser.add_argument(
    "--bytes",
    type=float,
    help="a card's memory, of which the context takes 600 MB",
)
parser.add_argument("--count", type=int, choices=range(1, 9), default=1, help="cards")
parser.add_argument(
    "--card", choices=MODELS, default="h100", help="its shape and rates"
)
parser.add_argument("--values", action="store_true", help="compute them, on the CPU")
parser.add_argument(
    "--count-bytes",
    action="store_true",
    help="add to the clock what each op reads and writes, in mapped host memory too",
)
parser.add_argument("--unless-there-is-a-card", action="store_true")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
if not (given.unless_there_is_a_card and has_card()):
    print("Running on the null GPU.", file=sys.stderr)
    os.environ.update(environment(given.bytes, given.count, given.card))
    os.environ.update(VALUES if given.values else {})
    os.environ.update({"NULL_GPU_COUNTS_BYTES": "1"} if given.count_bytes else {})
os.execvp(given.program, [given.program, *given.arguments])
