"""The model engine's requests. Each takes cache for its tokens, and memory outside the cache."""

import threading
from collections.abc import Callable

from gpuledger.sim.options import EngineOptions


class Traffic:
    """Schedules requests as vLLM does. Each connection's thread calls `complete`.

    A request starts when its prompt fits in the cache. If its output then does not fit, it is
    pre-empted, and starts again when the whole of it does.
    """

    def __init__(
        self, options: EngineOptions, cache_tokens: int, make_room: Callable[[int], None]
    ) -> None:
        self.cache_tokens = cache_tokens
        self._options, self._make_room = options, make_room
        lock = threading.Lock()
        self._changed, self._started = threading.Condition(lock), threading.Condition(lock)
        self._running = self._waiting = self._held_tokens = self._preemptions = 0

    def complete(self, prompt_tokens: int, output_tokens: int) -> None:
        """Return when the request is done. Raises WorkerFailed if it has killed a worker."""
        seconds = output_tokens * self._options.sim_token_seconds
        tokens = prompt_tokens + output_tokens
        with self._changed:
            self._start(prompt_tokens)
            self._decode(seconds / 2)
            if self._held_tokens + output_tokens > self.cache_tokens:
                self._preemptions += 1
                self._end(prompt_tokens)
                self._start(tokens)
            else:
                self._held_tokens += output_tokens
            self._decode(seconds / 2)
            self._end(tokens)

    def metrics(self) -> str:
        with self._changed:
            figures = {
                "num_requests_running": self._running,
                "num_requests_waiting": self._waiting,
                "kv_cache_usage_perc": self._held_tokens / max(1, self.cache_tokens),
                "num_preemptions_total": self._preemptions,
            }
        return "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in figures.items())

    def _start(self, tokens: int) -> None:
        self._waiting += 1
        self._changed.wait_for(
            lambda: (
                self._running < self._options.max_num_seqs
                and self._held_tokens + tokens <= self.cache_tokens
            )
        )
        self._waiting -= 1
        self._running += 1
        self._held_tokens += tokens
        self._make_room(self._running)
        self._started.notify_all()

    def _decode(self, seconds: float) -> None:
        """Each new prompt holds up the others, so requests that are sent together run together."""
        while self._started.wait(seconds):
            pass

    def _end(self, tokens: int) -> None:
        self._running -= 1
        self._held_tokens -= tokens
        self._changed.notify_all()
