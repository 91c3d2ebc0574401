"""Reads a command line: which engine it starts, in what environment, and how to add flags."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile

from gpuledger.engines.aphrodite import Aphrodite
from gpuledger.engines.infinity import Infinity
from gpuledger.engines.interface import Engine, Setting
from gpuledger.engines.llama import LlamaServer
from gpuledger.engines.lmdeploy import LmDeploy
from gpuledger.engines.ollama import Ollama
from gpuledger.engines.parsing.prefixes import Invocation, unwrap
from gpuledger.engines.parsing.shell import is_assignment
from gpuledger.engines.sglang import Sglang
from gpuledger.engines.tei import Tei
from gpuledger.engines.tensorrt import TensorRt
from gpuledger.engines.tgi import Tgi
from gpuledger.engines.unknown import Unknown
from gpuledger.engines.vllm import Vllm
from gpuledger.errors import CommandError
from gpuledger.gpus.selection import ORDER, VISIBLE

# These tools ask a service to start the engine, so the engine is not the wrapper's descendant.
_RUNTIMES = ("docker", "podman", "nerdctl", "ctr", "kubectl", "docker-compose", "podman-compose")
_STARTS = ("run", "exec", "start", "restart", "up", "create", "apply")
_TEI = re.compile(r"text-embeddings-router(-[0-9]+)?")  # one image has a build for each GPU family
# CUDA shows no GPU for any value that names none. These are the ones that people mean.
_NO_GPUS = ("", "-1", "none", "void", "nodevfiles")


class Command:
    """A parsed command line. Its `repr` shows no arguments, since they may hold API keys."""

    def __init__(self, argv: list[str], leading: dict[str, str], found: Invocation) -> None:
        self._argv, self._leading, self._found = argv, leading, found
        self.engine = _engine(found)
        self.environ: Mapping[str, str] = found.environ
        cleared = () if found.inherits else (VISIBLE, ORDER)
        self.sets = frozenset({*leading, *found.sets, *cleared})
        described = ascii((self.engine.kind, self.engine.configuration()))
        self.config_key = hashlib.sha256(described.encode()).hexdigest()[:32]

    @property
    def hides_gpus(self) -> bool:
        """Whether the engine is shown no GPU, on purpose."""
        return self.environ.get(VISIBLE, "all").strip().lower() in _NO_GPUS

    def accepts(self, setting: Setting) -> bool:
        """Whether this setting is certain to reach the engine, with nothing overriding it."""
        if self.engine.kind == Engine.kind or (setting.args and "--" in self._found.words):
            return False
        return not setting.environ or self.passes_on(*setting.environ)

    def passes_on(self, *variables: str) -> bool:
        """Whether these variables reach the engine unchanged by prefixes such as `env`."""
        return self._found.inherits and self._found.sets.isdisjoint(variables)

    def launch(self, setting: Setting | None) -> tuple[list[str], dict[str, str]]:
        """Return the argv to execute, and the variables to add to its environment."""
        if setting is None or not self.accepts(setting):
            return list(self._argv), dict(self._leading)
        found = self._found
        argv = found.rewrite([found.words[-1], *setting.args]) if setting.args else self._argv
        return list(argv), {**self._leading, **setting.environ}


def read_command(
    argv: Sequence[str], environ: Mapping[str, str], *, reads_files: bool = True
) -> Command:
    """Read what follows `--`. Raises CommandError if it can never work under the wrapper."""
    words, leading = list(argv), {}
    while words and (is_assignment(words[0]) or words[0] == "exec"):
        name, equals, value = words.pop(0).partition("=")
        if equals:
            leading[name] = value
    if not words:
        raise CommandError("there is no program to run: put the engine's command after --")
    found = unwrap(words, {**environ, **leading})
    found.reads_files = reads_files
    _refuse_containers(found)
    return Command(words, leading, found)


def _refuse_containers(found: Invocation) -> None:
    words = list(dropwhile(lambda word: word in ("exec", "sudo", "-E", "-n"), found.words))
    runtime = os.path.basename(words[0]) if words else ""
    if runtime in _RUNTIMES and (start := next((w for w in words if w in _STARTS), None)):
        tool = runtime if runtime in ("podman", "nerdctl") else "docker"
        raise CommandError(
            f"`{runtime} {start}` would start the engine where the wrapper cannot follow it. Run"
            f" the wrapper inside: {tool} run -v /run/gpuledger:/run/gpuledger:ro --entrypoint"
            " python3 IMAGE /run/gpuledger/gpuledger.pyz run -- COMMAND"
        )


def _engine(found: Invocation) -> Engine:
    """Choose the engine by the program and its first argument."""
    match [] if found.opaque else [found.program, *found.words[1:]]:
        case ["vllm" | "vllm.entrypoints.cli.main", "serve", *args]:
            return Vllm(args, found)
        case ["vllm.entrypoints.openai.api_server" | "vllm.entrypoints.api_server", *args]:
            return Vllm(args, found)
        case ["sglang", "serve", *args] | ["sglang.launch_server", *args]:
            return Sglang(args, found)
        case ["trtllm-serve", *args] if not "".join(args[:1]).startswith("disaggregated"):
            return TensorRt(args[1:] if args[:1] == ["serve"] else args, found)
        case ["text-generation-launcher" | "tgi-entrypoint.sh", *args]:
            return Tgi(args, found)
        case [program, *args] if _TEI.fullmatch(program):
            return Tei(args, found)
        case ["infinity_emb", "v1" | "v2", *args]:
            return Infinity(args, found)
        case ["lmdeploy", "serve", "api_server", *args]:
            return LmDeploy(args, found)
        case ["aphrodite", "run" | "serve", *args] | [
            "aphrodite.endpoints.openai.api_server",
            *args,
        ]:
            return Aphrodite(args, found)
        case ["llama-server", *args] | ["llama", "serve" | "server", *args]:
            return LlamaServer(args, found)
        case ["ollama", "serve" | "start"]:
            return Ollama(found)
    return Unknown(found)
