"""Groups a log's messages into starts. A start is one attempt of one engine, from its launch."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuledger.explain.log.messages import LLAMA, Role, Stage, processes
from gpuledger.explain.log.scanner import Sighting
from gpuledger.explain.log.stamps import Stamp

MOST_STARTS = 64
MOST_FAILURES = 32
# The ranks and tracebacks of one failure are logged within this many seconds of each other.
_ECHO_SECONDS = 30
_SETTINGS = ("fraction", "max_model_len", "blocks", "tensor_parallel_size")


class Mark(NamedTuple):
    """A position in the log, and the engine's time stamp there."""

    order: int
    clock: Stamp | None

    def seconds_to(self, other: "Mark") -> float | None:
        if self.clock and other.clock and self.clock.has_year == other.clock.has_year:
            return (other.clock.reading - self.clock.reading).total_seconds()
        return None

    def precedes(self, other: "Mark") -> bool:
        # Compose prints old logs service by service, so prefer time stamps to the order of lines.
        seconds = self.seconds_to(other)
        return self.order < other.order if seconds is None else seconds > 0


@dataclass(eq=False)
class LoggedStart:
    """What the log says about one start. Its start-up lasted from `began` to `settled`."""

    source: str
    began: Mark
    settled: Mark
    engine: str = ""
    core: str = ""
    stage: Stage = Stage.UNKNOWN
    place: Stage = Stage.UNKNOWN
    figures: dict[str, float] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    processes: dict[int, float] = field(default_factory=dict)
    error: Sighting | None = None
    last: Sighting | None = None
    gave_up: bool = False

    @property
    def name(self) -> str:
        return self.source or self.words.get("model", "")

    @property
    def kind(self) -> str | None:
        """The kind of failure, or None if it did not fail."""
        error = self.error.message.error if self.error else None
        if error == "oom":
            return self._oom_kind()
        figures = self.figures
        if "blocks" in figures:
            tokens, blocks = figures.get("kv_cache_tokens"), figures["blocks"]
            # The logged size counts the null block, which holds no request's tokens.
            too_few = tokens is not None and (
                tokens * (blocks - 1) < figures.get("max_model_len", 0) * blocks or not blocks
            )
            if error == "kv_cache_too_small" or (not error and too_few):
                return "block_override_too_small"
        return error

    @property
    def stopped_at(self) -> Stage:
        """The stage at which it failed, from its traceback or else its last progress line."""
        return self.stage if self.place is Stage.UNKNOWN else self.place

    def overlaps(self, other: "LoggedStart") -> bool:
        if other is self or min(self.stage, other.stage) < Stage.BEGUN:
            return False
        if self.source == other.source:
            # A restart has its predecessor's source too, but their lines do not interleave.
            return self.began.order < other.settled.order and other.began.order < self.settled.order
        return self.began.precedes(other.settled) and other.began.precedes(self.settled)

    def _oom_kind(self) -> str:
        stage = self.stopped_at
        if stage is Stage.UNKNOWN:
            return "oom_loading" if self.gave_up else "oom_serving"
        if stage is Stage.CACHING and self.engine == LLAMA:
            return "no_kv_memory"
        if stage <= Stage.LOADING:
            return "oom_loading"
        return {Stage.SERVING: "oom_serving", Stage.ASLEEP: "oom_waking"}.get(stage, "oom_warmup")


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
        if start is None or _is_over(start, seen, mark):
            start = self._open(seen, mark)
        _record(start, seen, mark)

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

    def _open(self, seen: Sighting, mark: Mark) -> LoggedStart:
        if len(self.recent) == MOST_STARTS:
            _count(self._older, self.recent.popleft())
            if len(self._older) > MOST_FAILURES:
                del self._older[next(iter(self._older))]
                self.forgot_failures = True
        self.recent.append(LoggedStart(seen.source, mark, mark))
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
    if role is Role.GAVE_UP:
        return False
    if start.gave_up:
        return True
    if seen.process.startswith("EngineCore") and start.core not in ("", seen.process):
        # Data-parallel cores are ranks of one start; the same name with a new PID is not.
        return seen.process.partition("pid=")[0] == start.core.partition("pid=")[0]
    if role is Role.OPENS:
        return start.stage >= stage or start.error is not None
    if not start.error:
        return role is Role.PROGRESS and stage <= Stage.LOADING and start.stage >= Stage.SERVING
    if role is Role.PROGRESS:
        return start.error.raised and seen.process == start.error.process
    return role is not Role.TRAFFIC and (start.settled.seconds_to(mark) or 0) > _ECHO_SECONDS


def _record(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    message = seen.message
    start.engine = start.engine or message.engine
    if seen.process.startswith("EngineCore"):
        start.core = start.core or seen.process
    match message.role:
        case Role.GAVE_UP:
            start.gave_up = True
        case Role.PLACE:
            # llama.cpp says what a buffer was for after it has failed to get it.
            if not start.error or message.engine == LLAMA or message.stage is Stage.ASLEEP:
                start.place = message.stage
        case Role.ERROR:
            _record_error(start, seen, mark)
        case Role.TRAFFIC:
            if not start.error and start.stage is not Stage.ASLEEP:
                start.place = Stage.SERVING
                start.figures |= message.read(seen.text)[0]
        case _:
            _record_progress(start, seen, mark)


def _record_error(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    figures, _ = seen.message.read(seen.text)
    if start.error and start.error.message.error != seen.message.error:
        return
    if start.error and seen.raised:
        start.error = replace(start.error, raised=True)
    if start.error and "tried_bytes" in start.figures and "tried_bytes" in figures:
        return  # another rank's figures are of another GPU
    if seen.message.error == "oom" and not start.error:
        start.figures.pop("free_bytes", None)  # what was free at launch
    in_sleep_allocator = "cumem_allocator" in seen.text[:200]
    if seen.message.stage is not Stage.UNKNOWN:
        start.place = seen.message.stage
    elif in_sleep_allocator and start.stopped_at in (Stage.UNKNOWN, Stage.SERVING):
        start.place = Stage.ASLEEP
    start.figures |= figures
    start.processes = processes(seen.text) or start.processes
    if not start.error:
        start.error = start.last = replace(seen, text="")
        start.settled = mark
        if start.stage >= Stage.SERVING:
            start.began = mark  # its start-up ended long ago, and must not overlap later starts


def _record_progress(start: LoggedStart, seen: Sighting, mark: Mark) -> None:
    figures, words = seen.message.read(seen.text)
    stage = seen.message.stage
    if start.error and not start.error.raised and stage is Stage.SERVING:
        start.error = None  # it was a warning, or the engine found another way
    if start.error:
        return
    if "model" in words and start.words.get("model", words["model"]) != words["model"]:
        start.figures, start.words = {}, {}  # those were another engine's arguments
    if "kv_cache_bytes" in figures and "kv_cache_bytes" in start.figures:
        # Every rank gets the smallest rank's cache size.
        figures["kv_cache_bytes"] = min(figures["kv_cache_bytes"], start.figures["kv_cache_bytes"])
    start.figures |= figures
    start.words |= words
    if start.stage < Stage.SERVING:
        start.settled, start.last = mark, replace(seen, text="")
    start.stage = stage if stage >= Stage.SERVING else max(stage, start.stage)
    start.place = Stage.UNKNOWN
