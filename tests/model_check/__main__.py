"""Runs the seeded simulation: one seed again, or one after another for a number of steps."""

import argparse
import time
from collections import Counter

from tests.model_check import chaos

parser = argparse.ArgumentParser(prog="python -m tests.model_check", description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="the first seed (default 0)")
parser.add_argument("--steps", type=int, default=1, help="go on to further seeds until this many")
arguments = parser.parse_args()

began, seed, tally = time.monotonic(), arguments.seed, Counter()
while tally["steps"] < arguments.steps:
    tally += chaos.run(seed)
    seed += 1
for what, count in sorted(tally.items()):
    print(f"{count:>10,} {what}")
print(f"seeds {arguments.seed} to {seed - 1} held, in {time.monotonic() - began:.0f} s")
