"""Starts the daemon's parts in order, and stops them in reverse."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from gpuledger import __version__
from gpuledger.api.address import DEFAULT_PORT
from gpuledger.core.rules import Rules
from gpuledger.daemon import listeners, logs
from gpuledger.daemon.clock import TICK_SECONDS
from gpuledger.daemon.http import server
from gpuledger.daemon.reader.readings import Reader
from gpuledger.daemon.reservations import Configured
from gpuledger.daemon.service import Service
from gpuledger.daemon.socket_folder import SocketFolder
from gpuledger.daemon.store.snapshot import Store
from gpuledger.daemon.webhook import Webhook
from gpuledger.linux import proc
from gpuledger.linux.sdnotify import notify

DEFAULT_LISTEN = ("127.0.0.1", DEFAULT_PORT)

# The unit is ordered before Docker, so a slow or hung driver must not delay READY=1 for longer.
_DRIVER_WAIT_SECONDS = 1
_FILE_CHECK_SECONDS = 5
_LAUNCHER_RETRY_SECONDS = 10

log = structlog.get_logger()


@dataclass(frozen=True)
class Settings:
    socket: Path
    socket_mode: int
    socket_gid: int | None
    state_dir: Path
    listen: tuple[str, int] | None
    listen_required: bool
    expose_processes: bool
    trust_pids: bool
    rules: Rules
    reader_argv: Sequence[str]
    simulated: str | None
    webhook: str | None = field(default=None, repr=False)
    reservations: Sequence[Configured] = ()


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises SetupFailed, NewerStore or NoDriver."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.get_running_loop().set_exception_handler(logs.LoopErrors())
    task = asyncio.create_task(_serve(settings))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    log.info("stopped")


async def _serve(settings: Settings) -> None:
    systemd = os.environ.pop("NOTIFY_SOCKET", None)
    async with contextlib.AsyncExitStack() as stack:
        folder = SocketFolder(settings.socket, settings.socket_mode, settings.socket_gid)
        stack.callback(folder.close)
        unix = folder.bind()
        assert unix
        stack.enter_context(unix)
        # Before NVML and the store, so that engines can start even if the daemon then fails.
        folder.publish_launcher()

        reader = Reader(settings.reader_argv, trust_pids=settings.trust_pids)
        stack.push_async_callback(reader.close)
        store = Store(settings.state_dir / "ledger.db", proc.boot_id())
        stack.callback(store.close)
        service = Service(settings.rules, store, reader, settings.simulated)
        stack.callback(service.close)
        if settings.webhook:
            webhook = Webhook(settings.webhook, service.about()["node"])
            service.subscribers.append(webhook.take)
            _start_task(webhook.deliver(), stack)
        first_reading = _start_task(
            service.start(settings.socket.parent, settings.reservations), stack
        )
        await asyncio.wait([first_reading], timeout=_DRIVER_WAIT_SECONDS)
        if first_reading.done():
            first_reading.result()  # with no driver, exit before serving any request

        serving = partial(server.serving, service, folder, settings.expose_processes)
        if tcp := _listen(settings):
            stack.enter_context(tcp)
            await stack.enter_async_context(serving(tcp))
        listen = await stack.enter_async_context(serving(unix))
        addresses = {"socket": str(settings.socket), "url": _url(tcp)}

        async def poll() -> None:
            if is_early := not first_reading.done():
                log.warning("waiting_for_driver", **addresses)
                notify(systemd, "READY=1")
            await first_reading
            _log_start(settings, service, addresses)
            if not is_early:
                notify(systemd, "READY=1")
            await service.poll()

        stack.callback(notify, systemd, "STOPPING=1")
        loops = (
            poll(),
            _tick(service, folder, systemd),
            _keep_socket(folder, listen),
            _keep_launcher(folder),
            _keep_lock(store),
        )
        await asyncio.gather(*(_start_task(loop, stack) for loop in loops))


def _start_task(
    coroutine: Coroutine[Any, Any, None], stack: contextlib.AsyncExitStack
) -> asyncio.Task[None]:
    """Start a task that is cancelled, and waited for, when the stack unwinds."""
    task = asyncio.create_task(coroutine)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)
    return task


async def _tick(service: Service, folder: SocketFolder, systemd: str | None) -> None:
    """Once a second, advance the clock and feed systemd's watchdog.

    This is separate from the poller, which may be waiting for a hung driver. The watchdog is not
    fed while the socket is missing: a restart makes systemd create the socket's folder, which the
    daemon may have no right to create.
    """
    while True:
        await asyncio.sleep(TICK_SECONDS)
        service.now()
        if folder.is_reachable():
            notify(systemd, "WATCHDOG=1")


async def _keep_socket(folder: SocketFolder, listen: server.Listen) -> None:
    """Restore the socket whenever it is deleted or replaced. Each new failure is logged once."""
    problem = None
    while True:
        await asyncio.sleep(TICK_SECONDS)
        try:
            if sock := folder.bind():
                await listen(sock)
                log.warning("socket_restored", socket=str(folder.path))
            problem = None
        except listeners.SetupFailed as error:
            if str(error) != problem:
                log.error("socket_not_restored", why=str(error))
            problem = str(error)


async def _keep_launcher(folder: SocketFolder) -> None:
    """Publish the launcher again whenever it is deleted or damaged."""
    while True:
        await asyncio.sleep(_FILE_CHECK_SECONDS)
        if folder.has_launcher() or not folder.is_reachable():
            continue
        # In a thread, because the build takes longer than `--max-gap`.
        if await asyncio.to_thread(folder.publish_launcher):
            log.warning("launcher_restored", folder=str(folder.path.parent))
        else:
            await asyncio.sleep(_LAUNCHER_RETRY_SECONDS - _FILE_CHECK_SECONDS)


async def _keep_lock(store: Store) -> None:
    while True:
        await asyncio.sleep(_FILE_CHECK_SECONDS)
        store.keep_lock()


def _listen(settings: Settings) -> socket.socket | None:
    """Open the TCP socket. A failure is fatal only if the user chose the address."""
    try:
        return listeners.tcp(*settings.listen) if settings.listen else None
    except listeners.SetupFailed as error:
        if settings.listen_required:
            raise
        log.error("metrics_not_served", why=str(error))
        return None


def _url(tcp: socket.socket | None) -> str | None:
    if tcp is None:
        return None
    host, port = tcp.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def _log_start(settings: Settings, service: Service, addresses: dict[str, str | None]) -> None:
    for card in service.ledger.cards.values():
        gpu = card.gpu
        log.info("gpu", index=gpu.index, uuid=gpu.uuid, name=gpu.name, bytes=gpu.capacity_bytes)
    if settings.simulated:
        hint = "gpuledger run -- vllm serve asr --gpu-memory-utilization 0.35"
        log.warning("simulated", note=f"these cards are not real; try `{hint}`")
    if not settings.trust_pids:
        host_pids = service.about()["host_pids"]
        why = "with --pids ignore" if host_pids else "outside the host's PID namespace"
        note = f"{why}, use is estimated and verdicts are unknown"
        log.warning("no_attribution", note=note)
    log.info("serving", version=__version__, **addresses, leases=len(service.ledger.leases))
