"""Talks to an engine's OpenAI-compatible server: its model's name, completions and metrics."""

import asyncio
import contextlib
import json
import math
import random
import time
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from gpuledger.ramp.address import Endpoint

KEY_VARIABLE = "GPULEDGER_API_KEY"
_QUERY_SECONDS = 10
_MOST_REPLY_BYTES = 16 << 20
_MOST_QUOTED = 200
# Each is one token after a space, in the usual vocabularies.
_WORDS = "the of and to in is it on at by we he be as or an if so no up".split()  # noqa: SIM905
_METRICS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "cache_use",
    "vllm:gpu_cache_usage_perc": "cache_use",
    "vllm:num_preemptions_total": "preemptions",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:token_usage": "cache_use",
    "sglang:num_retracted_requests_total": "preemptions",
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "llamacpp:kv_cache_usage_ratio": "cache_use",
}
_FLAGS = {"sglang": "--max-running-requests", "llamacpp": "--parallel"}


class RequestFailed(Exception):
    """The message completes "the engine ..."."""


class Completion(NamedTuple):
    seconds: float
    prompt_tokens: int | None  # as the engine counted them
    output_tokens: int | None


class EngineFigures(NamedTuple):
    """One reading of an engine's metrics. None means that it has no such metric."""

    running: float | None = None
    waiting: float | None = None
    cache_use: float | None = None  # from 0 to 1
    preemptions: float | None = None


class EngineClient:
    """Use it with `async with`. It follows no redirect and uses no proxy."""

    def __init__(self, endpoint: Endpoint, key: str | None) -> None:
        self._url, self._model = endpoint.url, ""
        self.flag = "--max-num-seqs"  # what limits this engine's concurrency
        connector: aiohttp.BaseConnector
        if endpoint.unix_path:
            connector = aiohttp.UnixConnector(endpoint.unix_path, force_close=True, limit=0)
        else:
            connector = aiohttp.TCPConnector(ssl=not endpoint.is_own, force_close=True, limit=0)
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    async def __aenter__(self) -> "EngineClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def choose_model(self, name: str | None) -> None:
        """Take the named model, or else the first that the engine serves."""
        match _parsed(await self._call("/v1/models")):
            case {"data": [{"id": str(first)} as model, *_]}:
                self._model = name or first
                self.flag = _FLAGS.get(str(model.get("owned_by")), self.flag)
            case _:
                raise RequestFailed("lists no model at /v1/models")

    async def complete(self, input_tokens: int, output_tokens: int) -> Completion:
        """Send a prompt that is like no other, so that a prefix cache cannot hide its cost."""
        prompt = " ".join(random.choices(_WORDS, k=input_tokens))
        body = {"model": self._model, "prompt": prompt, "max_tokens": output_tokens}
        began = time.monotonic()
        reply = _parsed(await self._call("/v1/completions", body | {"ignore_eos": True}))
        seconds = time.monotonic() - began
        match reply:
            case {"usage": {"prompt_tokens": int(read), "completion_tokens": int(written)}}:
                return Completion(seconds, read, written)
            case {"choices": list()}:
                return Completion(seconds, None, None)
        raise RequestFailed("answered /v1/completions with no completion")

    async def figures(self) -> EngineFigures:
        """Read its metrics, if it has any. Those of several engines or ranks are put together."""
        try:
            lines = (await self._call("/metrics")).splitlines()
            known = "\n".join(line for line in lines if line.startswith(tuple(_METRICS)))
            samples = [
                s for family in text_string_to_metric_families(known) for s in family.samples
            ]
        except (RequestFailed, ValueError):
            return EngineFigures()
        found: dict[str, float] = {}
        for sample in samples:
            if (field := _METRICS.get(sample.name)) and math.isfinite(sample.value):
                so_far = found.get(field, 0)
                found[field] = (
                    max(so_far, sample.value) if field == "cache_use" else so_far + sample.value
                )
                if sample.name.startswith("sglang:"):  # its counter is absent until it counts
                    found.setdefault("preemptions", 0)
        return EngineFigures(**found)

    async def _call(self, path: str, body: object = None) -> str:
        """A completion has no time limit of its own, as its step has one."""
        timeout = aiohttp.ClientTimeout(total=None if body else _QUERY_SECONDS)
        method, content = "POST" if body else "GET", bytearray()
        try:
            request = self._session.request(
                method, self._url + path, json=body, allow_redirects=False, timeout=timeout
            )
            async with request as response:
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > _MOST_REPLY_BYTES:
                        raise RequestFailed(f"answered {path} with over 16 MiB")
        except asyncio.TimeoutError:
            raise RequestFailed(f"did not answer {path} in time") from None
        except aiohttp.ClientConnectorError as error:
            raise RequestFailed(f"cannot be reached ({error.os_error})") from None
        except (aiohttp.ClientError, OSError) as error:
            raise RequestFailed(f"broke off {path} ({type(error).__name__})") from None
        text = content.decode(errors="replace")
        if response.status in (401, 403):
            raise RequestFailed(f"answered {response.status}: put its key in {KEY_VARIABLE}")
        if response.status != 200:
            raise RequestFailed(f"answered {path} with {response.status}{_complaint(text)}")
        return text


def _parsed(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _complaint(text: str) -> str:
    match _parsed(text):
        case {"error": {"message": str(said)} | str(said)} | {"message": str(said)}:
            return f" ({said[:_MOST_QUOTED]})"
    return ""
