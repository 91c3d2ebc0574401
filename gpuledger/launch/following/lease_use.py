"""Tells whether a script uses its lease. If so, replacing the lease would break the script."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from gpuledger.api.environment import KEEPER_NAME
from gpuledger.launch.process import execution
from gpuledger.linux import proc

_USE = re.compile(
    rb"GPULEDGER_(LEASE|TOKEN)\b|\bgpuledger(\.pyz)?[\"',\s]+(run|turn|release)\b"
    rb"|\bimport gpuledger\b|\bfrom gpuledger import\b"
)
_COMMENT = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_MOST_BYTES = 256 << 10
_MOST_WORDS = 256


def uses_lease(argv: Sequence[str], environ: Mapping[str, str], engine_pid: int) -> bool:
    """Search the words of the command and of the engine's ancestors, and the files they name."""
    with contextlib.suppress(OSError):
        argv = [execution.locate(argv[0], environ), *argv[1:]]
    commands = [(argv, "")]
    with contextlib.suppress(OSError):
        for pid, _ in proc.ancestors(engine_pid):
            if not (parent := proc.stat(pid)) or parent.name == KEEPER_NAME.decode():
                break
            commands.append((proc.command_line(pid), f"/proc/{pid}/cwd"))
    texts = (text for words, folder in commands for text in _texts(words, folder))
    return any(_USE.search(_COMMENT.sub(b"", text)) for text in texts)


def _texts(argv: Sequence[str], folder: str) -> Iterator[bytes]:
    line = "\n".join(argv)
    yield os.fsencode(line)
    for word in {*argv, *re.findall(r"[^\s\"';&|()]+", line)[:_MOST_WORDS]}:
        if os.path.isfile(path := os.path.join(folder, word)):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if b"\0" not in (text := file.read(_MOST_BYTES)):
                    yield text
