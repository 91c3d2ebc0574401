"""Posts findings to a URL, such as a chat service's. A slow receiver never delays the ledger.

The URL's path is usually its secret. So the log names only the host, and never quotes an error.
"""

import asyncio
import html
from collections.abc import Iterable
from urllib.parse import urlsplit

import aiohttp
import msgspec
import structlog

from gpuledger.api.codes import Severity
from gpuledger.core.effects import Effect, Found
from gpuledger.core.findings.board import Condition
from gpuledger.text import plain

MAX_WAITING = 256
PAUSES_SECONDS: tuple[float, ...] = (1, 5, 25)  # before each retry
_TIMEOUT_SECONDS = 10

log = structlog.get_logger()


class Webhook:
    def __init__(self, url: str, node: str) -> None:
        self._url, self._host, self._node = url, urlsplit(url).hostname, node
        self._waiting: asyncio.Queue[Condition] = asyncio.Queue(MAX_WAITING)

    def take(self, effects: Iterable[Effect]) -> None:
        """Queue each finding that has opened as a warning or worse, or has become one."""
        for effect in effects:
            if isinstance(effect, Found) and effect.open:
                if effect.finding.severity is Severity.INFO:
                    continue
                if self._waiting.full():
                    self._log_loss(self._waiting.get_nowait(), "too many are waiting")
                self._waiting.put_nowait(effect.finding)

    async def deliver(self) -> None:
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session:
            while True:
                finding = await self._waiting.get()
                if why := await self._post_with_retries(session, finding):
                    self._log_loss(finding, why)

    async def _post_with_retries(
        self, session: aiohttp.ClientSession, finding: Condition
    ) -> str | None:
        """Return why it could not be posted, or None once it has been."""
        document = {"text": self._text(finding), "node": self._node}
        document["finding"] = msgspec.to_builtins(finding)
        for pause_seconds in (0, *PAUSES_SECONDS):
            await asyncio.sleep(pause_seconds)
            try:
                async with session.post(self._url, json=document, allow_redirects=False) as reply:
                    status = reply.status
            except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
                why = type(error).__name__
                continue
            why = f"HTTP {status}"
            if status < 500 and status not in (408, 429):
                return None if 200 <= status < 300 else why
        return why

    def _text(self, finding: Condition) -> str:
        """A process's name must not become a link or a mention in the chat."""
        heading = f"gpuledger on {self._node}: {finding.code.value} ({finding.severity.value})"
        text = html.escape(plain(f"{heading}: {finding.message}"), quote=False)
        return text.replace("@", "@\N{ZERO WIDTH SPACE}").replace("](", "] (")

    def _log_loss(self, finding: Condition, why: str) -> None:
        log.warning("webhook_failed", host=self._host, code=finding.code.value, why=why)
