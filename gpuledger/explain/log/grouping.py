"""Groups a log's messages into starts, and counts the starts that failed in the same way."""

from collections import deque
from typing import NamedTuple

from gpuledger.engines.messages import OLLAMA, Role, StartStage, llama
from gpuledger.explain.log.recording import ASIDES, record
from gpuledger.explain.log.scanner import Sighting
from gpuledger.explain.log.starts import LoggedStart, Mark

MOST_STARTS = 64
MOST_FAILURES = 32
# The ranks and tracebacks of one failure are logged within this many seconds of each other.
_ECHO_SECONDS = 30
_SETTINGS = ("fraction", "max_model_len", "blocks", "tensor_parallel_size")


class Repeat(NamedTuple):
    """The latest of the starts that failed in the same way, and their count."""

    start: LoggedStart
    times: int


class Starts:
    """The latest starts in a log, and a tally of the failures among the older ones."""

    def __init__(self) -> None:
        self.recent: deque[LoggedStart] = deque()
        self.forgot_failures = False
        self._older: dict[object, Repeat] = {}
        self._order = 0

    def add(self, seen: Sighting) -> None:
        self._order += 1
        mark = Mark(self._order, seen.clock)
        start = self._find(seen)
        if seen.message.is_common and (start is None or start.engine != seen.engine):
            return
        if start is None or _is_over(start, seen, mark):
            # A source seldom changes its engine, and Ollama's runner does not say whose it is.
            start = self._open(seen, mark, start.engine if start else "")
        record(start, seen, mark)

    def failures(self) -> list[Repeat]:
        """Return one entry for each distinct failure, the latest last."""
        tally = dict(self._older)
        for start in self.recent:
            _count(tally, start)
        return sorted(tally.values(), key=lambda repeat: repeat.start.settled.order)

    def _find(self, seen: Sighting) -> LoggedStart | None:
        """Return this source's latest start, unless the process tag points to an earlier start."""
        latest = None
        for start in reversed(self.recent):
            if start.source == seen.source:
                if not seen.process.startswith("EngineCore") or start.core == seen.process:
                    return start
                latest = latest or start
        return latest

    def _open(self, seen: Sighting, mark: Mark, engine: str) -> LoggedStart:
        if len(self.recent) == MOST_STARTS:
            _count(self._older, self.recent.popleft())
            if len(self._older) > MOST_FAILURES:
                del self._older[next(iter(self._older))]
                self.forgot_failures = True
        self.recent.append(LoggedStart(seen.source, mark, mark, engine, is_engine_guessed=True))
        return self.recent[-1]


def _count(tally: dict[object, Repeat], start: LoggedStart) -> None:
    if kind := start.kind:
        settings = (frozenset(start.words.items()), *map(start.figures.get, _SETTINGS))
        key = (start.source, kind, settings)
        kept, times = tally.pop(key, (start, 0))
        # Keep the start with the most figures: a restart may be cut short, or logged only in part.
        tally[key] = Repeat(start if len(start.figures) >= len(kept.figures) else kept, times + 1)


def _is_over(start: LoggedStart, seen: Sighting, mark: Mark) -> bool:
    """Whether this message belongs to a later start than `start`."""
    role, stage = seen.message.role, seen.message.stage
    if role in ASIDES:
        return False
    if start.engine == OLLAMA and seen.message is llama.METADATA and not start.error:
        return False  # it also reads a loaded model's vocabulary this way
    if start.gave_up:
        return True
    if seen.process.startswith("EngineCore") and start.core not in ("", seen.process):
        # Data-parallel cores are ranks of one start; the same name with a new PID is not.
        return seen.process.partition("pid=")[0] == start.core.partition("pid=")[0]
    if role is Role.OPENS:
        return start.stage >= stage or bool(start.error or start.death)
    if role is Role.EARLY:
        return start.stage >= StartStage.SERVING or bool(start.error or start.death)
    if not start.error:
        return (
            role is Role.PROGRESS
            and stage <= StartStage.LOADING
            and start.stage >= StartStage.SERVING
        )
    if role is Role.PROGRESS:
        return start.error.raised and seen.process == start.error.process
    return role is not Role.TRAFFIC and (start.settled.seconds_to(mark) or 0) > _ECHO_SECONDS
