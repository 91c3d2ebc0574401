"""Collects an engine's output, and builds the report on it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuledger.api.documents import LeaseState
from gpuledger.explain.diagnosis import oom, sizing
from gpuledger.explain.diagnosis.evidence import Evidence, LedgerEvidence, names
from gpuledger.explain.log.messages import Stage
from gpuledger.explain.log.scanner import Scanner
from gpuledger.explain.log.starts import LoggedStart, Repeat, Starts
from gpuledger.explain.report import FailureReport, table, wrap

# Takes a failed start, and whether it is the last failure in the log. Returns what the ledger saw
# of that start, and a sentence on how that record was chosen.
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
        starts = [
            {"source": case.start.name or None, "ready": _ready(case), "figures": case.figures}
            for case in self.others
        ]
        return json.dumps({"failures": failures, "starts": starts, "notes": self.notes}, indent=2)

    def lines(self, width: int) -> list[str]:
        paragraphs = [failure.lines(width) for failure in self.failures]
        paragraphs += [_breakdown(case, width) for case in self.others]
        paragraphs += [wrap(note, width) for note in self.notes]
        return [line for paragraph in paragraphs for line in ("", *paragraph)][1:]


class Transcript:
    """Reads an engine's output, and keeps only what concerns GPU memory."""

    def __init__(self) -> None:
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
        latest = {(start.name, start.source): start for start in self._starts.recent}
        rest = [start for start in latest.values() if not start.kind]
        others = [self._evidence(start, LedgerEvidence()) for start in rest if not start.gave_up]
        others = [case for case in others if case.budget_rows() or _ready(case)]
        notes += self._notes(rest, others, bool(failures))
        return Report(failures, others, list(dict.fromkeys(filter(None, notes))))

    def _evidence(self, start: LoggedStart, audit: LedgerEvidence) -> Evidence:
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

    def _notes(self, rest: list[LoggedStart], others: list[Evidence], failed: bool) -> list[str]:
        notes = [_unexplained(start) for start in rest if start.gave_up]
        if self._starts.forgot_failures:
            notes.append("The log has too many distinct failures: the oldest are left out.")
        if failed or notes:
            return notes
        if not others:
            return [
                "No GPU memory failure was found: the log has none of the errors of vLLM, SGLang,"
                " PyTorch or llama.cpp. If an engine did fail, give its whole output, stdout and"
                " stderr, from its launch."
            ]
        if all(map(_ready, others)):
            return ["Nothing failed for want of GPU memory."]
        return [
            "No GPU memory error is in the log, but it ends before start-up does. If the engine"
            " vanished, look for a kill by the host's OOM killer (`dmesg`) or by a probe."
        ]


def _ready(case: Evidence) -> bool:
    return case.start.stopped_at >= Stage.SERVING


def _unexplained(start: LoggedStart) -> str:
    who = start.name or "The engine"
    if start.stage is Stage.UNKNOWN:
        return (
            f"Not enough to tell. {who} failed to start, but this is only its last message, which"
            " is the same for every cause. Give the lines above it, from the launch."
        )
    return (
        f"{who} failed to start, but the log shows no GPU memory error. Look at the first"
        " traceback in the lines above its last message."
    )


def _breakdown(case: Evidence, width: int) -> list[str]:
    figures = case.figures
    outcome = "started" if _ready(case) else "was still starting where its lines end"
    sentences = [f"{case.start.name or 'The engine'} {outcome}."]
    tokens, length = figures.get("kv_cache_tokens"), figures.get("max_model_len")
    if tokens:
        requests = f": {tokens / length:.2f} requests of {length:,}" if length else ""
        sentences.append(f"Its KV cache holds {tokens:,} tokens{requests}.")
    if case.rivals:
        rivals = names(case.rivals)
        sentences.append(f"It overlapped {rivals}, so on a shared GPU it may have lost cache.")
    return wrap(" ".join(sentences), width) + table(case.budget_rows())
