"""A simulated node: a folder of cards, and a `vllm` command that runs the model engine on them."""

import itertools
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuledger.gpus.model import Gpu
from gpuledger.sim.card import Context, SimulatedCard
from gpuledger.units import MAX_BYTES

DIRECTORY_VARIABLE = "GPULEDGER_SIM_DIR"


class SimulatedNode:
    """The cards in one folder: a source of readings, and somewhere to allocate."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).absolute()
        self._cards = [SimulatedCard.at(path) for path in _card_paths(self.directory)]
        if not self._cards:
            raise FileNotFoundError(
                f"{self.directory} has no simulated cards: `gpuledger serve --simulate` makes them"
            )

    @classmethod
    def create(
        cls, directory: str | os.PathLike[str], capacities_bytes: Sequence[int]
    ) -> "SimulatedNode":
        """Create these cards. An existing card with the same capacity is kept as it is."""
        if not capacities_bytes or not all(0 < size <= MAX_BYTES for size in capacities_bytes):
            raise ValueError("a simulated node needs at least one card, of 1 byte to 1 PiB each")
        folder = Path(directory).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for surplus in _card_paths(folder)[len(capacities_bytes) :]:
            surplus.unlink()
        for index, capacity_bytes in enumerate(capacities_bytes):
            path = _card_path(folder, index)
            if not path.exists() or SimulatedCard.at(path).capacity_bytes != capacity_bytes:
                # Like /dev/nvidia0, a card is open to every user who can reach its folder.
                _publish(path, SimulatedCard.blank(capacity_bytes), 0o666)
        install_engine(folder, "gpuledger.sim", "vllm")
        return cls(folder)

    @classmethod
    def from_environ(cls) -> "SimulatedNode":
        """The node that `$GPULEDGER_SIM_DIR` names."""
        if not os.environ.get(DIRECTORY_VARIABLE):
            raise LookupError(f"set {DIRECTORY_VARIABLE} to the folder of a simulated node")
        return cls(os.environ[DIRECTORY_VARIABLE])

    def environ(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """An environment in which `vllm` is the model engine on this node."""
        environ = engine_environ(self.directory, os.environ if base is None else base)
        return environ | {DIRECTORY_VARIABLE: str(self.directory)}

    def gpus(self) -> list[Gpu]:
        return [
            Gpu(card.uuid, index, card.name, card.capacity_bytes)
            for index, card in enumerate(self._cards)
        ]

    def used_bytes(self, uuid: str) -> int:
        """Everything in use on the card, whether or not its owner can be seen."""
        return self._card(uuid).used_bytes()

    def processes(self, uuid: str) -> dict[int, int]:
        """Bytes by PID, for the living processes that the caller's PID namespace contains."""
        return self._card(uuid).processes()

    def open(self, index_or_uuid: int | str, *, lag_seconds: float = 0) -> Context:
        """A context for the calling process, whose memory outlives it by `lag_seconds`."""
        return Context(self._card(index_or_uuid), lag_seconds)

    def _card(self, index_or_uuid: int | str) -> SimulatedCard:
        for index, card in enumerate(self._cards):
            if index_or_uuid in (index, str(index), card.uuid):
                return card
        raise LookupError(
            f"the simulated node has no GPU {index_or_uuid}: its last is GPU {len(self._cards) - 1}"
        )


def install_engine(folder: Path, module: str, *arguments: str) -> None:
    """Write `bin/vllm`, which runs this module with this Python."""
    # The Python file is called vllm too, so that the process's command line looks like vLLM's.
    program = (
        f"import runpy, sys\nsys.argv[1:1] = {list(arguments)!r}\n"
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)\n"
    )
    # A shell script, as a `#!` line cannot name a Python whose path is long or has a space.
    script = (
        "#!/bin/sh\n"
        "# gpuledger's model engine. This is not vLLM.\n"
        f'[ -n "${DIRECTORY_VARIABLE}" ] || {DIRECTORY_VARIABLE}={shlex.quote(str(folder))}\n'
        f"export {DIRECTORY_VARIABLE}\n"
        f'exec {shlex.join([sys.executable, str(folder / "libexec/vllm")])} "$@"\n'
    )
    for name, text in (("libexec", program), ("bin", script)):
        (folder / name).mkdir(exist_ok=True)
        _publish(folder / name / "vllm", os.fsencode(text), 0o755)


def engine_environ(folder: Path, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with the folder's `vllm` first on PATH."""
    return {**base, "PATH": f"{folder / 'bin'}{os.pathsep}{base.get('PATH', os.defpath)}"}


def _card_path(folder: Path, index: int) -> Path:
    return folder / f"gpu{index}.card"


def _card_paths(folder: Path) -> list[Path]:
    paths = (_card_path(folder, index) for index in itertools.count())
    return list(itertools.takewhile(Path.exists, paths))


def _publish(path: Path, content: bytes, mode: int) -> None:
    """Write a file atomically."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    draft.write_bytes(content)
    draft.chmod(mode)
    draft.replace(path)
