"""The container of a wrapped `docker run`: its image, its processes and its addresses."""

import os
import tempfile
import time
from collections.abc import Callable

from gpuledger.engines import ContainerCommand, Image, Probe
from gpuledger.engines.parsing.flags import address_to_dial
from gpuledger.errors import MISCONFIGURED, Failure
from gpuledger.launch.console import Console
from gpuledger.launch.process.runtime import ContainerHandle, Runtime
from gpuledger.launch.process.subreaper import Subreaper
from gpuledger.linux import proc

_POLL_SECONDS = 0.02
_FIND_SECONDS = 60  # from the container's creation to its start
_PULL_SECONDS = 30 * 60


def read_image(command: ContainerCommand) -> Image | None:
    found = _runtime(command).inspect("image", command.run.image)
    config = found.get("Config") or {} if found else {}
    return (
        Image(*(config.get(key) or () for key in ("Entrypoint", "Cmd", "Env"))) if found else None
    )


def pull_image(command: ContainerCommand, keeper: Subreaper, console: Console) -> Image | None:
    """Pull an image before the wait. Otherwise its engine is unknown, and the pull holds a turn."""
    run, runtime = command.run, _runtime(command)
    if run.last("--pull") == "never":
        return None
    console.say("its image is not here, so it is pulled first")
    console.extend_start(_PULL_SECONDS, "pulling its image")
    console.flushed().wait(1)
    platform = [f"--platform={name}" for name in run.values("--platform")]
    keeper.start([*runtime.argv, "pull", *platform, run.image], runtime.environ, (2, 2))
    keeper.wait()  # if it failed, so will `run`, in the runtime's own words
    return read_image(command)


class Container:
    """One start's container. Until `find` has returned, it has no processes."""

    def __init__(self, command: ContainerCommand) -> None:
        try:
            scratch = tempfile.mkdtemp(prefix="gpuledger-container-")
        except OSError as error:
            raise Failure(MISCONFIGURED, f"no temporary folder ({error}): set TMPDIR") from None
        own, given = os.path.join(scratch, "id"), command.run.last("--cidfile")
        given = given and command.outside.path(given)
        self.options = [] if given else [f"--cidfile={own}"]
        # The runtime refuses a file that exists. The container that it names is not this start's.
        id_file = given if given and not os.path.exists(given) else own
        self.handle = ContainerHandle(_runtime(command), id_file, scratch)
        self._pid = 0
        self._address = ""
        self._published: dict[int, tuple[str, int]] = {}  # by the port inside

    def find(self, is_over: Callable[[], bool]) -> int | None:
        """Wait until the container runs, and return its first process's PID on the host."""
        while not (is_over() or (name := self.handle.read_id())):
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _FIND_SECONDS
        while not is_over() and time.monotonic() < deadline:
            found = self.handle.runtime.inspect("container", name)
            if found and found["State"]["Pid"]:
                self._pid, network = found["State"]["Pid"], found.get("NetworkSettings") or {}
                addresses = (x.get("IPAddress") for x in (network.get("Networks") or {}).values())
                self._address = next(filter(None, addresses), "")
                self._published = {
                    int(port[:-4]): (address_to_dial(to[0]["HostIp"]), int(to[0]["HostPort"]))
                    for port, to in (network.get("Ports") or {}).items()
                    if to and port.endswith("/tcp")
                }
                return int(self._pid)
            time.sleep(_POLL_SECONDS)
        return None

    def processes(self) -> list[proc.Stat]:
        return proc.family(self._pid) if self._pid else []

    def route(self, probe: Probe, is_given: bool) -> Probe | None:
        """Return the probe at an address that is the container's alone, if it has one.

        An engine's own port is the one inside. A `--ready-*` option gives the published one.
        """
        if probe.port is None or (is_given and not probe.host.startswith(("127.", "localhost"))):
            return None
        inside_of = {port: inside for inside, (_, port) in self._published.items()}
        inside = inside_of.get(probe.port, probe.port) if is_given else probe.port
        direct = (self._address, inside) if self._address else None
        # The runtime's proxy accepts a connection before the engine does, so it needs a request.
        published = self._published.get(inside)
        address = (published or direct) if probe.path else (direct or published)
        return Probe(probe.path, address[1], address[0], tls=probe.tls) if address else None


def _runtime(command: ContainerCommand) -> Runtime:
    return Runtime(command.run.runtime, command.outside.environ)
