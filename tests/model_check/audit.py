"""Holds verdicts against the truth of seeded scenarios. `make soak` runs many seeds."""

import argparse
import sys
from collections import Counter

from gpuledger.api.codes import Verdict
from tests.fake_nvml.profiles import PROFILES
from tests.model_check.scenarios import HIDDEN, LISTED, UNDISTURBED, Scenario, reported

GROUPS = {"undisturbed": UNDISTURBED, "listed mover": LISTED, "hidden gigabyte": HIDDEN}


def judge(stories, profiles, seeds, list_seconds=0.005):
    """A count of the verdicts, and the scenarios whose verdict was wrong."""
    verdicts, wrong = Counter(), []
    for story, profile, seed in ((a, b, c) for a in stories for b in profiles for c in seeds):
        audit, truth = Scenario(seed, story, profile, list_seconds).run()
        verdicts[audit.verdict.value] += 1
        missed = truth and audit.verdict is Verdict.CLEAN
        if missed or reported(audit).keys() - truth.keys():
            wrong.append((story, profile, seed, audit.sentence))
    return verdicts, wrong


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model_check.audit", description=__doc__)
    parser.add_argument("--seeds", type=int, default=25, help="for each story on each profile")
    parser.add_argument("--list-ms", type=float, default=5, help="what one process list takes")
    arguments = parser.parse_args()
    seeds, failed = range(arguments.seeds), False
    for group, stories in GROUPS.items():
        verdicts, wrong = judge(stories, PROFILES, seeds, arguments.list_ms / 1000)
        print(
            f"{group}: {verdicts.total()} turns, {len(wrong)} wrong; {dict(verdicts)}", flush=True
        )
        for case in wrong:
            print("   ", *case)
        failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
