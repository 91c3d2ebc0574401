"""Collects an engine's output, and builds the report on it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import filterfalse

from gpuledger.api.documents import LeaseState
from gpuledger.explain import outcomes
from gpuledger.explain.diagnosis import oom, sizing, spill
from gpuledger.explain.diagnosis.evidence import Evidence, LedgerEvidence
from gpuledger.explain.log.grouping import Repeat, Starts
from gpuledger.explain.log.scanner import Scanner
from gpuledger.explain.log.starts import LoggedStart
from gpuledger.explain.report import FailureReport, wrap

# Takes a start, and whether it is the last failure in the log. Returns what the ledger saw of that
# start, and a sentence on how that record was chosen.
LedgerLookup = Callable[[LoggedStart, bool], tuple[LedgerEvidence | None, str]]

_SUMMARY_WIDTH = 79 - len("gpuledger: ")
_DIAGNOSES = {
    "no_kv_memory": sizing.no_kv_memory,
    "kv_cache_too_small": sizing.kv_cache_too_small,
    "not_enough_free": sizing.not_enough_free,
    "profiling_assertion": sizing.profiling_assertion,
    "oom_serving": oom.cache_exhausted,
    "unbalanced_gpus": sizing.unbalanced_gpus,
    "block_override_too_small": sizing.block_override_too_small,
}


@dataclass(frozen=True)
class Report:
    """The whole answer for one log."""

    failures: list[FailureReport]
    others: list[Evidence]  # the latest start of each engine, if it did not fail
    notes: list[str]

    def as_json(self) -> str:
        """Return the output of `--json`. docs/explain.md lists its fields."""
        failures = [failure.json_fields() for failure in self.failures]
        starts = list(map(outcomes.json_fields, self.others))
        return json.dumps({"failures": failures, "starts": starts, "notes": self.notes}, indent=2)

    def lines(self, width: int) -> list[str]:
        paragraphs = [failure.lines(width) for failure in self.failures]
        paragraphs += [outcomes.lines(case, width) for case in self.others]
        paragraphs += [wrap(note, width) for note in self.notes]
        return [line for paragraph in paragraphs for line in ("", *paragraph)][1:]


class Transcript:
    """Reads an engine's output, and keeps only what concerns GPU memory."""

    def __init__(self, card_bytes: int | None = None) -> None:
        """`card_bytes` is the size of one GPU, for a log that does not give it."""
        self._card_bytes = card_bytes
        self._starts = Starts()
        self._scanner = Scanner(self._starts.add)

    def feed(self, line: str) -> None:
        """Take a line, several lines, or a piece of a very long one."""
        self._scanner.feed(line)

    def skip(self) -> None:
        """Mark a gap in the input, so that the text before and after it is not joined."""
        self._scanner.flush()

    def summary(self, lease: LeaseState | None) -> list[str]:
        """Return the lines to print after a failed run. `lease` is the last start's lease."""
        audit = LedgerEvidence.of(lease, *lease["rooms"].values()) if lease else None
        report = self.report(lambda _, is_last: (audit if is_last else None, ""))
        return [line for failure in report.failures for line in failure.lines(_SUMMARY_WIDTH)]

    def report(self, look_up: LedgerLookup = lambda *_: (None, "")) -> Report:
        self._scanner.flush()
        repeats = self._starts.failures()
        failures, notes = [], []
        for repeat in repeats:
            audit, note = look_up(repeat.start, repeat is repeats[-1])
            failures.append(self._explain(repeat, audit or LedgerEvidence()))
            notes.append(note)
        # A later start hides an earlier one, unless that one had trouble of another kind.
        latest = {
            (start.name, start.source, outcomes.trouble(start)): start
            for start in self._starts.recent
            if not start.is_empty
        }
        rest = [start for start in latest.values() if not start.kind]
        others = []
        for start in filterfalse(outcomes.failed_to_start, rest):
            audit, note = look_up(start, False) if start.sizing else (None, "")
            others.append(self._evidence(start, audit or LedgerEvidence()))
            notes.append(note if audit and audit.has_lost_cache else "")
        others = [case for case in others if outcomes.has_news(case)]
        remarks = list(filter(None, map(outcomes.remark, rest)))
        if self._starts.forgot_failures:
            remarks.append("The log has too many distinct failures: the oldest are left out.")
        notes += remarks if remarks or failures else [outcomes.conclusion(others)]
        return Report(failures, others, list(dict.fromkeys(filter(None, notes))))

    def _evidence(self, start: LoggedStart, audit: LedgerEvidence) -> Evidence:
        audit = replace(audit, capacity_bytes=self._card_bytes or audit.capacity_bytes)
        return Evidence(start, [*filter(start.overlaps, self._starts.recent)], audit)

    def _explain(self, repeat: Repeat, audit: LedgerEvidence) -> FailureReport:
        start, kind = repeat.start, repeat.start.kind or ""
        case = self._evidence(start, audit)
        ran_out = start.error is not None and start.error.message.error == "oom"
        diagnosis = (oom.out_of_memory if ran_out else _DIAGNOSES[kind])(case)
        if not any(diagnosis.advice):
            diagnosis = replace(diagnosis, advice=["Use a smaller model, or a larger GPU."])
        figures: dict[str, object] = dict(case.figures)
        if start.processes:
            figures["processes"] = [
                {"pid": pid, "used_bytes": size} for pid, size in start.processes.items()
            ]
        return FailureReport(kind, start.name, repeat.times, figures, diagnosis)


def spill_warning(lines: Iterable[str]) -> str | None:
    """Return a sentence on the layers that these lines of output show on the CPU, if any."""
    transcript = Transcript()
    for line in lines:
        transcript.feed(line)
    warnings = filter(None, map(spill.warning, reversed(transcript.report().others)))
    return next(warnings, None)
