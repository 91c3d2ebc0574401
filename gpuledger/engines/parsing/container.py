"""Reads `docker run` and `podman run`: the options, the image, and what the container will run."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import NamedTuple

from gpuledger.engines.parsing.prefixes import Invocation
from gpuledger.errors import CommandError

NVIDIA_VISIBLE = "NVIDIA_VISIBLE_DEVICES"

# These tools ask a service to start the engine, so the engine is not the wrapper's descendant.
_TOOLS = ("docker", "podman", "nerdctl", "ctr", "kubectl", "docker-compose", "podman-compose")
_STARTS = ("run", "exec", "start", "restart", "up", "create", "apply")
# Every other option of `run` takes a value.
_SWITCHES = """
    -d -i -P -q -t --detach --disable-content-trust --env-host --help --http-proxy --init
    --interactive --no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged
    --publish-all --quiet --read-only --read-only-tmpfs --replace --rm --rmi --rootfs --sig-proxy
    --tls-verify --tty --unsetenv-all --use-api-socket
""".split()  # noqa: SIM905
_LONG_NAMES = {"-d": "--detach", "-e": "--env"}
_FALSE = ("0", "f", "false")
_MOST_BYTES = 1 << 20


class Image(NamedTuple):
    """An image's defaults."""

    entrypoint: Sequence[str] = ()
    command: Sequence[str] = ()
    variables: Sequence[str] = ()  # NAME=value


class ContainerRun(NamedTuple):
    runtime: list[str]  # the words before `run`
    options: list[tuple[str, str]]
    image: str
    arguments: list[str]

    def values(self, option: str) -> list[str]:
        return [value for name, value in self.options if name == option]

    def last(self, option: str) -> str | None:
        return next(reversed(self.values(option)), None)

    def program(self, image: Image) -> tuple[list[str], list[str]]:
        """Return the entry point, and its arguments."""
        if (given := self.last("--entrypoint")) is not None:
            return [given] if given else [], self.arguments
        return list(image.entrypoint), self.arguments or list(image.command)

    def environ(self, image: Image, outside: Invocation) -> dict[str, str]:
        files = map(outside.path, self.values("--env-file") if outside.reads_files else ())
        entries = [*image.variables, *_lines(files), *self.values("--env")]
        environ = {}
        for name, equals, value in (entry.partition("=") for entry in entries):
            if equals or name in outside.environ:
                environ[name] = value if equals else outside.environ[name]
        return environ

    def gpus(self, environ: Mapping[str, str]) -> list[str] | None:
        """Return the indices or UUIDs of the container's GPUs. None means all of them."""
        named = [entry for text in self.values("--gpus") for entry in _gpus_option(text)]
        for device in self.values("--device"):
            named += re.findall(r"^(?:nvidia\.com/gpu=|/dev/nvidia(?=[0-9]))([^:]+)", device)
        if not named and self.last("--privileged") in (None, *_FALSE):
            named = [entry.strip() for entry in environ.get(NVIDIA_VISIBLE, "").split(",")]
        if not named or "all" in named:
            return None
        return [entry for entry in named if entry not in ("", "none", "void")]


def read_run(found: Invocation) -> ContainerRun | None:
    """Read a command that starts a container. Raises CommandError if it cannot be followed."""
    words = list(dropwhile(lambda word: word in ("exec", "sudo", "-E", "-n"), found.words))
    tool = os.path.basename(words[0]) if words else ""
    if tool not in _TOOLS or not (start := next((w for w in words if w in _STARTS), None)):
        return None
    at = found.words.index(start)
    runtime = [word for word in found.words[:at] if word != "container"]
    hosts = [*runtime, *(found.environ.get(name, "") for name in ("DOCKER_HOST", "CONTAINER_HOST"))]
    is_local = not any(re.search("(tcp|ssh)://", host) for host in hosts)
    is_plain = tool in ("docker", "podman") and start == "run" and "compose" not in runtime
    if found.opaque or not (is_plain and is_local):
        tool, said = tool if tool in ("podman", "nerdctl") else "docker", f"{tool} {start}"
        raise CommandError(
            f"this `{said}` would start the engine where the wrapper cannot follow it. Give the"
            " wrapper a plain `docker run` on this machine, with no shell around it. Or run the"
            f" wrapper inside: {tool} run -v /run/gpuledger:/run/gpuledger:ro --entrypoint"
            " python3 IMAGE /run/gpuledger/gpuledger.pyz run -- COMMAND"
        )
    rest = found.words[at + 1 :]
    options = list(_take_options(rest))
    if not rest:
        raise CommandError(f"`{tool} run` names no image: put one after its options")
    run = ContainerRun(runtime, options, rest[0], rest[1:])
    _require_attached(run, tool)
    return run


def _take_options(rest: list[str]) -> Iterator[tuple[str, str]]:
    """Remove the options from the front of the list."""
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = word.partition("=")
        if not word.startswith("--") and len(name) > 2:
            name, equals, value = word[:2], "=", word[2:]
            if name in _SWITCHES:  # as in -it
                rest.insert(0, f"-{value}")
                equals = ""
        if not equals:
            is_switch = name in _SWITCHES or not rest or rest[0].startswith("--")
            value = "true" if is_switch else rest.pop(0)
        yield _LONG_NAMES.get(name, name), value


def _require_attached(run: ContainerRun, tool: str) -> None:
    wrong = {
        "-d": (run.last("--detach") or "false").lower() not in _FALSE,
        "--restart": run.last("--restart") not in (None, "no"),
        "--sig-proxy": (run.last("--sig-proxy") or "true").lower() in _FALSE,
    }
    if option := next((option for option in wrong if wrong[option]), None):
        raise CommandError(
            f"with {option}, the container would outlive the wrapper that holds its lease. Leave"
            f" {option} out, and let a unit or a supervisor run `gpuledger run -- {tool} run --rm"
            " ...`. Or run the wrapper inside the container, as docs/compose.md shows"
        )


def _gpus_option(text: str) -> list[str]:
    """Read `all`, `2`, `device=1` or `"device=0,1",capabilities=compute`."""
    if devices := re.search(r'"device=([^"]*)"|\bdevice=([^,]*)', text):
        return (devices[1] or devices[2] or "").split(",")
    count = re.search(r"(?:^|,)(?:count=)?([0-9]{1,3})(?:,|$)", text)
    return [str(index) for index in range(int(count[1]))] or ["none"] if count else ["all"]


def _lines(paths: Iterator[str]) -> Iterator[str]:
    """The variables in these files. A file that cannot be read is the runtime's to report."""
    for path in filter(os.path.isfile, paths):  # reading a pipe would leave nothing in it
        with (
            contextlib.suppress(OSError),
            open(path, encoding="utf-8-sig", errors="replace") as file,
        ):
            lines = (line.lstrip() for line in file.read(_MOST_BYTES).splitlines())
            yield from (line for line in lines if line and not line.startswith("#"))
