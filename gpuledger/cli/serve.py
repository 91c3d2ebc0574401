"""`gpuledger serve`: turns flags and variables into the daemon's settings, and runs it."""

import argparse
import asyncio
import contextlib
import grp
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpuledger.api.address import socket_path
from gpuledger.api.environment import ON_WORDS
from gpuledger.cli.arguments import Parser, read_positive_duration
from gpuledger.cli.config import Config, read_config
from gpuledger.core.rules import Rules
from gpuledger.daemon import logs
from gpuledger.daemon.listeners import NotInGroup, SetupFailed
from gpuledger.daemon.main import DEFAULT_LISTEN, Settings, serve
from gpuledger.daemon.reader.link import NVML_CHILD
from gpuledger.daemon.reader.readings import NoDriver
from gpuledger.daemon.store.database import NewerStore
from gpuledger.daemon.worker import BlockingWorker
from gpuledger.errors import MISCONFIGURED, NO_DRIVER, Failure
from gpuledger.linux import proc
from gpuledger.units import parse_size

_SYSTEM_STATE = Path("/var/lib/gpuledger")
_STATE_DIR_TIMEOUT_SECONDS = 2


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    try:
        settings = _settings(args)
        with logs.configured(args.log_format, args.log_level):
            asyncio.run(serve(settings))
    except NotInGroup as error:
        # The status is that of any other bad setting, which the systemd unit does not retry.
        raise Failure(2, str(error)) from None
    except (SetupFailed, NewerStore) as error:
        raise Failure(MISCONFIGURED, str(error)) from None
    except NoDriver as error:
        hint = "with no GPU, try `gpuledger demo` or `gpuledger serve --simulate`"
        raise Failure(NO_DRIVER, str(error), hint) from None
    return 0


def make_parser() -> Parser:
    parser = Parser(
        "serve",
        "Run the daemon. Every flag has a variable: --state-dir is GPULEDGER_STATE_DIR, and a"
        " switch takes 1 or 0. A flag beats its variable, and both beat the config file.",
        example="--socket-group video --config /etc/gpuledger.yaml",
    )
    readers: dict[str, tuple[Callable[[str], Any], str | None]] = {}

    def option(
        flag: str, read: Callable[[str], Any], default: str | None, metavar: str, text: str
    ) -> None:
        """Declare a flag. Its text is parsed later, so that an error can name its variable."""
        readers[flag] = read, default
        if read is _switch:
            parser.add_argument(flag, action="store_const", const="1", help=text)
        else:
            text += f" (default: {default})" if default else ""
            parser.add_argument(flag, metavar=metavar, help=text)

    def time_option(flag: str, default: str, text: str) -> None:
        option(flag, read_positive_duration, default, "TIME", text)

    option("--socket", str, None, "PATH", "the socket (default: /run/gpuledger/gpuledger.sock)")
    option("--socket-group", _group, None, "GROUP", "the group that may use the socket")
    option("--socket-mode", _mode, "0660", "MODE", "the socket's permissions")
    option("--state-dir", Path, None, "DIR", f"the store's folder (default: {_SYSTEM_STATE})")
    option(
        "--listen", _address, None, "HOST:PORT", "read-only TCP, or off (default: 127.0.0.1:10127)"
    )
    option("--expose-processes", _switch, "0", "", "name processes on TCP beyond loopback too")
    option("--webhook", _url, None, "URL", "where to post findings that are warnings or worse")
    option("--reserve", _bytes, "0B", "SIZE", "memory on each GPU that is never granted")
    time_option("--turn-timeout", "30m", "when a turn is passed on")
    time_option("--max-gap", "100ms", "the longest that a turn may go unwatched and still be clean")
    time_option("--ttl", "60s", "the life of a lease that must be renewed")
    time_option(
        "--unreadable-timeout", "60s", "when waiters for a GPU that cannot be read are refused"
    )
    option("--max-leases-per-user", _count, "1024", "N", "waiting ones included")
    pids_help = "trust or ignore NVML's PIDs; auto trusts them in the host's PID namespace"
    option("--pids", _one_of("auto", "trust", "ignore"), "auto", "HOW", pids_help)
    option("--log-format", _one_of("auto", "json", "console"), "auto", "FORMAT", "json or console")
    option("--log-level", _one_of("info", "warning", "error"), "info", "LEVEL", "or warning, error")
    option("--simulate", _switch, "0", "", "serve simulated cards in place of NVML's")
    option("--sim-gpus", _sizes, None, "SIZES", "their capacities (default: two RTX 5090s)")
    option("--sim-dir", Path, None, "DIR", "their folder (default: in the state folder)")

    parser.add_argument("--config", metavar="FILE", help="YAML with these flags, and reservations")

    parser.set_defaults(readers=readers)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser()
    args = parser.parse_args(argv)
    readers = args.readers
    path = args.config or os.environ.get("GPULEDGER_CONFIG")
    try:
        config = read_config(path, readers) if path else Config({}, [])
    except ValueError as error:
        parser.error(f"{path}: {error}")
    args.reservations = config.reservations
    for flag, (read, default) in readers.items():
        name = flag[2:].replace("-", "_")
        variable = f"GPULEDGER_{name.upper()}"
        sources = (
            (flag, getattr(args, name)),
            (variable, os.environ.get(variable) or None),
            (f"{path}: {flag[2:]}", config.flags.get(flag) or None),
        )
        source, text = next((pair for pair in sources if pair[1] is not None), (flag, default))
        try:
            setattr(args, name, None if text is None else read(text))
        except ValueError as error:
            parser.error(f"{source}: {error}")
    return args


def _settings(args: argparse.Namespace) -> Settings:
    state_dir = args.state_dir or _default_state_dir()
    reader_argv: Sequence[str] = NVML_CHILD
    simulated = None
    if args.simulate:
        state_dir /= "simulated"  # simulated history must not mix with real history
        simulated = _simulate(args.sim_dir or state_dir / "cards", args.sim_gpus)
        reader_argv = [sys.executable, "-m", "gpuledger.sim.reader", simulated]
    automatic = args.simulate or proc.in_host_pid_namespace()
    return Settings(
        socket=Path(socket_path(args.socket)),
        socket_mode=args.socket_mode,
        socket_gid=args.socket_group,
        state_dir=state_dir,
        listen=DEFAULT_LISTEN if args.listen is None else args.listen or None,
        listen_required=args.listen is not None,
        expose_processes=args.expose_processes,
        trust_pids=automatic if args.pids == "auto" else args.pids == "trust",
        rules=Rules(
            reserve_bytes=args.reserve,
            turn_seconds=args.turn_timeout,
            max_gap_seconds=args.max_gap,
            ttl_seconds=args.ttl,
            unreadable_seconds=args.unreadable_timeout,
            max_leases_per_user=args.max_leases_per_user,
        ),
        reader_argv=reader_argv,
        simulated=simulated,
        webhook=args.webhook,
        reservations=args.reservations,
    )


def _simulate(folder: Path, capacities: list[int] | None) -> str:
    """Open or create the simulated cards, and return their folder."""
    from gpuledger.sim import REPORT_CAPACITY_BYTES, SimulatedNode

    try:
        if capacities is None and any(folder.glob("gpu*")):
            return str(SimulatedNode(folder).directory.absolute())
        node = SimulatedNode.create(folder, capacities or [REPORT_CAPACITY_BYTES] * 2)
    except (OSError, ValueError) as error:
        raise SetupFailed(f"cannot simulate cards in {folder} ({error}): see --sim-dir") from None
    return str(node.directory.absolute())


def _default_state_dir() -> Path:
    """Return the system's state folder if it is writable, and the user's otherwise.

    If the check hangs, the system's folder is used. The store then reports the hung disk.
    """

    def can_write() -> bool:
        return os.access(_SYSTEM_STATE if _SYSTEM_STATE.exists() else _SYSTEM_STATE.parent, os.W_OK)

    worker = BlockingWorker("state-dir")
    writable = worker.submit(can_write)
    worker.stop()
    if not worker.wait(writable, _STATE_DIR_TIMEOUT_SECONDS) or writable.result():
        return _SYSTEM_STATE
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "gpuledger")


def _switch(text: str) -> bool:
    if text.lower() not in (*ON_WORDS, "0", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither on nor off: write 1 or 0")
    return text.lower() in ON_WORDS


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return read


def _group(text: str) -> int:
    try:
        return int(text) if re.fullmatch("[0-9]{1,9}", text) else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {text!r}: create it, or give its number") from None


def _mode(text: str) -> int:
    if not re.fullmatch("0?[0-7]{3}", text):
        raise ValueError(f"{text!r} is not a mode: write it in octal, as 0660")
    return int(text, 8)


def _address(text: str) -> tuple[str, int] | tuple[()]:
    """Read `HOST:PORT`. `off` gives an empty tuple, because None means that no flag was given."""
    if text in ("off", ""):
        return ()
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not an address: write 127.0.0.1:10127, [::]:10127 or off")
    return match[1] or match[2] or "0.0.0.0", int(match[3])


def _url(text: str) -> str:
    """Check a URL. The error does not repeat it, since it holds a secret."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(text.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text.strip()
    raise ValueError("that is not a URL: write https://HOST/PATH")


def _bytes(text: str) -> int:
    """Read a size with a unit. `parse_size` also takes shares, and its errors would offer them."""
    if text != "0" and not re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*[A-Za-z]+\s*", text):
        raise ValueError(f"{text!r} is not a number with a unit: write 2GiB or 512MiB")
    return 0 if text == "0" else parse_size(text).bytes or 0


def _sizes(text: str) -> list[int]:
    return [_bytes(part) for part in text.split(",")]


def _count(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise ValueError(f"{text!r} is not a whole number above zero")
    return int(text)
