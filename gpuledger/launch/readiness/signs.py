"""Decides when the command has finished allocating, from its output, its server or its memory."""

import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from gpuledger.engines import Engine, Probe, Progress
from gpuledger.launch.nested import Siblings
from gpuledger.launch.options import Options
from gpuledger.launch.process.log_tail import LogTail, split
from gpuledger.launch.readiness.plateau import Plateau, Stage, serving_port, work_done
from gpuledger.launch.readiness.probes import Prober
from gpuledger.linux.proc import Stat
from gpuledger.units import format_duration

_POLL_SECONDS = 0.2
_SERVING_SECONDS = 120
# An engine that is being replaced frees its GPU memory a moment before it closes its port.
_FOREIGN_GRACE_SECONDS = 3

# Moves a probe, which the user gave or not, to an address that is a container's alone.
Route = Callable[[Probe, bool], Probe | None]


class Readiness:
    """Waits for a sign that the command is ready.

    A `--ready-*` flag gives the sign if there is one. Otherwise the signs are a known engine's log
    line and health check. A plateau in its memory is the last resort: see `plateau.py`.
    """

    def __init__(
        self,
        options: Options,
        engine: Engine,
        descendants: Callable[[], list[Stat]],
        excerpt: LogTail,
    ) -> None:
        self._options, self._engine, self._descendants = options, engine, descendants
        given = _given_probe(options)
        self._automatic = given is None and options.ready_log is None
        self._is_script = self._automatic and engine.kind == Engine.kind
        self._probe = engine.probe() if self._automatic else given
        self._prober = self._probe and Prober(self._probe, descendants)
        self._progress = Progress()
        self._reading = threading.Lock()
        self._is_ready = self._is_over = False
        # A script may have printed the line while its engine waited.
        self._matched = bool(
            options.ready_log and any(map(options.ready_log.search, excerpt.lines()))
        )
        self._warn_at = time.monotonic() + _FOREIGN_GRACE_SECONDS
        self._changed = threading.Event()
        self._sampled_at, self._listens = 0.0, ""
        self.excerpt = excerpt
        self._trusts_log = True

    @property
    def kv_cache_bytes(self) -> int | None:
        return self._progress.kv_cache_bytes

    @property
    def is_pending(self) -> bool:
        return not (self._is_ready or self._is_over)

    @property
    def _guesses(self) -> bool:
        """Whether a plateau is the only sign. That ends if the output reveals a known engine."""
        return self._automatic and not self._engine.known

    @property
    def _logged(self) -> bool:
        return self._matched or (self._automatic and self._progress.allocated)

    def ignore_log(self) -> None:
        """Another engine starts too, so the engine's own lines cannot be told from that one's."""
        with self._reading:
            self._trusts_log, self._progress = False, Progress()

    def hear(self, lines: bytes, unfinished: bytes) -> None:
        """Scan the command's output. Once the command is ready, output is only copied."""
        self.excerpt.add(lines, started=self._is_ready)
        if not self.is_pending:
            return
        pattern = self._options.ready_log
        with self._reading:
            for line in split(lines):
                if self._trusts_log:
                    self._progress = self._engine.read(line)
                self._matched |= bool(pattern and pattern.search(line))
            self._matched |= bool(pattern and any(map(pattern.search, split(unfinished))))
        if self._logged:
            self._changed.set()

    def wait(
        self,
        say: Callable[[str], None],
        used_bytes: Callable[[], int | None],
        allocated: Callable[[], bool],
        settle: Callable[[], None],
        route: Route | None = None,
    ) -> bool:
        """Block until the command is ready (True) or has ended (False).

        `allocated` says whether every rank of a corrected engine has finished allocating.
        `settle` waits until the output so far has reached `hear`.
        """
        if route and self._probe and (routed := route(self._probe, not self._automatic)):
            self._prober = Prober(routed, None)
        plateau = Plateau(self._options.plateau_seconds, time.monotonic())
        if self._guesses and self.is_pending:
            say(
                f"guessing: it counts as ready {describe(self._options, self._engine)}."
                " --ready-url, --ready-port or --ready-log would make that certain"
            )
        siblings = Siblings(self._descendants) if self._is_script else None
        guessed = self._guesses
        while not self._is_over:
            if guessed and not self._guesses:
                guessed = False
                say("its output shows a known engine, so its log says when it is ready")
            has_sign = self._logged or (self._automatic and allocated()) or self._answers(say)
            is_still = self._automatic and not has_sign and self._is_still(plateau, used_bytes())
            if siblings and siblings.are_starting():
                time.sleep(_POLL_SECONDS)
            elif has_sign or is_still:
                if not (has_sign or self._guesses):
                    say("its own sign has not come, but its memory is still" + self._listens)
                    self._prober = None
                break
            elif self._changed.wait(_POLL_SECONDS * (2 if self._guesses else 1)):
                self._changed.clear()
        settle()  # the cache's size is in lines that may still be on their way
        with self._reading:  # `end` must give the same answer, or this could end a retry's turn
            self._is_ready = self._is_ready or not self._is_over
        return self._is_ready

    def _is_still(self, plateau: Plateau, used_bytes: int | None) -> bool:
        """Sample the plateau. It reads all of /proc, so it skips some of the polls."""
        now = time.monotonic()
        if now - self._sampled_at < min(1, self._options.plateau_seconds / 4):
            return False
        self._sampled_at, processes = now, self._descendants()
        port = serving_port(processes, self._engine)
        self._listens = f" and it listens on port {port}" if port else ""
        if self._prober and self._prober.is_loading:
            stage = Stage.LOADING
        elif port:
            stage = Stage.LISTENING
        elif self._guesses:
            stage = Stage.UNKNOWN
        else:
            stage = Stage.LOADING if self._probe else Stage.UNREACHABLE
        return plateau.reached(now, used_bytes, work_done(processes, self._engine), stage)

    def _answers(self, say: Callable[[str], None]) -> bool:
        if self._prober and self._prober.answers():
            self._prober = None
            return True
        if self._prober and self._prober.is_foreign and time.monotonic() >= self._warn_at:
            self._warn_at = float("inf")  # warn only once
            say("warning: another process answers on its port, which does not count")
        return False

    def wait_until_serving(self) -> None:
        """Block until the server answers, which is a little after it has finished allocating."""
        deadline = time.monotonic() + _SERVING_SECONDS
        while self._prober and not self._is_over and time.monotonic() < deadline:
            if self._prober.answers():
                return
            time.sleep(_POLL_SECONDS)

    def end(self) -> bool:
        """Call once the command has gone. Returns whether it had become ready."""
        with self._reading:
            self._is_over, self._is_ready = True, self._is_ready or self._logged
        self._changed.set()
        return self._is_ready


def describe(options: Options, engine: Engine) -> str:
    """Say how readiness is judged, in words that follow "it counts as ready"."""
    if options.ready_log:
        return "once its output matches --ready-log"
    if given := _given_probe(options):
        return "once --ready-url answers" if given.path else f"once it listens on port {given.port}"
    still = f"its memory has been still for {format_duration(options.plateau_seconds)}"
    if not engine.known:
        return f"once {still}"
    signs = ["its log says that it has allocated"] if engine.logs_readiness else []
    if probe := engine.probe():
        signs.append(f"{probe.path} answers on {probe.unix_path or f'port {probe.port}'}")
    return f"once {' or '.join(signs)}; failing that, once it listens on a port and {still}"


def _given_probe(options: Options) -> Probe | None:
    if options.ready_port is not None:
        return Probe("", options.ready_port, "localhost")
    if options.ready_url is None:
        return None
    url = urlsplit(options.ready_url)
    tls = url.scheme == "https"
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    return Probe(path, url.port or (443 if tls else 80), url.hostname or "", tls=tls)
