"""The daemon's log: structlog on stderr, written so that a stalled reader cannot stall a lease."""

import asyncio
import contextlib
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from gpuledger.text import plain

_BACKLOG_LINES = 10_000
_REPEAT_SECONDS = 10


class _Stderr:
    """A file for structlog that writes from a thread. If its queue is full, it drops the line."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(_BACKLOG_LINES)
        self._dropped = 0
        self._thread = threading.Thread(target=self._drain, name="log", daemon=True)
        self._thread.start()

    def write(self, line: str | None) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._dropped += 1

    def report_drops(self, _logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        """Add `lines_dropped` to the first line that is logged after a loss."""
        if self._dropped and not self._lines.full():
            event["lines_dropped"], self._dropped = self._dropped, 0
        return event

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.write(None)
        self._thread.join(timeout=1)

    def _drain(self) -> None:
        while (line := self._lines.get()) is not None:
            data = line.encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextlib.contextmanager
def configured(style: str, level: str) -> Iterator[None]:
    """Set up the log. `style` is json, console, or auto (console on a terminal)."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    render: list[Processor] = [structlog.processors.JSONRenderer()]
    if style == "console" or (style == "auto" and terminal):
        colors = terminal and not os.environ.get("NO_COLOR")
        console = structlog.dev.ConsoleRenderer(
            colors=colors, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        render = [_escape_text, console]
    stderr = _Stderr()
    structlog.configure(
        processors=[
            stderr.report_drops,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="timestamp"),
            structlog.processors.format_exc_info,
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(stderr),  # type: ignore[arg-type]
        cache_logger_on_first_use=True,
    )
    # aiohttp would log a malformed request with its token. The client still gets the error.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    with contextlib.closing(stderr):
        yield


class LoopErrors:
    """An asyncio exception handler that logs a repeated error at most every ten seconds.

    The default handler writes straight to stderr, and can do so a thousand times a second.
    """

    def __init__(self) -> None:
        self._last, self._at = "", 0.0

    def __call__(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if repr(error) != self._last or time.monotonic() - self._at >= _REPEAT_SECONDS:
            self._last, self._at = repr(error), time.monotonic()
            # An OSError may mean that descriptors have run out, and a traceback needs imports.
            cause = {"error": str(error)} if isinstance(error, OSError) else {"exc_info": error}
            structlog.get_logger().error("loop_failed", why=context["message"], **cause)


def _escape_text(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    return {
        key: plain(value) if isinstance(value, str) and key != "exception" else value
        for key, value in event.items()
    }
