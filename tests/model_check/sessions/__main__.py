"""Runs real client sessions against the real core: one seed again, or many in a row."""

import argparse
import time
from collections import Counter

from tests.model_check.sessions import chaos

parser = argparse.ArgumentParser(prog="python -m tests.model_check.sessions", description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="the first seed (default 0)")
parser.add_argument("--seeds", type=int, default=1, help="how many to run (default 1)")
arguments = parser.parse_args()

began, seeds = time.monotonic(), range(arguments.seed, arguments.seed + arguments.seeds)
for what, count in sorted(sum(map(chaos.run, seeds), Counter()).items()):
    print(f"{count:>10,} {what}")
print(f"seeds {seeds[0]} to {seeds[-1]} held, in {time.monotonic() - began:.0f} s")
