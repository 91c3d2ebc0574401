"""What a log says about one start: one attempt of one engine, from its launch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.engines.messages import LLAMA, OLLAMA, StartStage
from gpuledger.explain.log.scanner import Sighting
from gpuledger.explain.log.stamps import Stamp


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
    stage: StartStage = StartStage.UNKNOWN
    place: StartStage = StartStage.UNKNOWN
    figures: dict[str, float] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    processes: dict[int, float] = field(default_factory=dict)
    error: Sighting | None = None
    last: Sighting | None = None
    sizing: Sighting | None = None  # the first message that gave the size of its cache
    gave_up: bool = False
    is_engine_guessed: bool = False
    is_stopping: bool = False
    death: Sighting | None = None
    exception: Sighting | None = None  # the first since it last made progress, or since it died
    doubt: Sighting | None = None  # a failed allocation that may not be a failure on the GPU
    fullest: str = ""  # the rank whose figures these are, if other ranks had more room
    parts: dict[str, dict[str, float]] = field(default_factory=dict)  # figures by rank or by GPU

    @property
    def runs_on_ggml(self) -> bool:
        return self.engine in (LLAMA, OLLAMA)

    @property
    def is_empty(self) -> bool:
        """Whether the log shows only which engine this is."""
        ended = self.gave_up or self.death or self.doubt
        return not (ended or self.last or self.place is not StartStage.UNKNOWN)

    @property
    def is_ready(self) -> bool:
        return self.stopped_at >= StartStage.SERVING

    @property
    def has_spilled(self) -> bool:
        """Whether part of the model is on the CPU."""
        on_gpu, layers = self.figures.get("gpu_layers"), self.figures.get("model_layers")
        if on_gpu is None or layers is None:
            return False
        return on_gpu < layers or "split_layers" in self.figures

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
        elif not error and not self.is_ready:
            # A log that was cut off before its traceback still shows this.
            cache = figures.get("final_cache_bytes", figures.get("kv_cache_bytes", 0))
            return "no_kv_memory" if cache < 0 else None
        return error

    @property
    def stopped_at(self) -> StartStage:
        """The stage at which it failed, from its traceback or else its last progress line."""
        return self.stage if self.place is StartStage.UNKNOWN else self.place

    def overlaps(self, other: "LoggedStart") -> bool:
        if other is self or min(self.stage, other.stage) < StartStage.BEGUN:
            return False
        if self.source == other.source:
            # A restart has its predecessor's source too, but their lines do not interleave.
            return self.began.order < other.settled.order and other.began.order < self.settled.order
        return self.began.precedes(other.settled) and other.began.precedes(self.settled)

    def _oom_kind(self) -> str:
        stage = self.stopped_at
        if stage is StartStage.UNKNOWN:
            return "oom_loading" if self.gave_up else "oom_serving"
        if stage is StartStage.CACHING and self.runs_on_ggml:
            return "no_kv_memory"
        if stage <= StartStage.LOADING:
            return "oom_loading"
        return {StartStage.SERVING: "oom_serving", StartStage.ASLEEP: "oom_waking"}.get(
            stage, "oom_warmup"
        )
