"""Reads a command line: which engine it starts, in what environment, and how to add flags."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence

from gpuledger.engines.aphrodite import Aphrodite
from gpuledger.engines.infinity import Infinity
from gpuledger.engines.interface import Engine, Setting
from gpuledger.engines.llama import LlamaServer
from gpuledger.engines.lmdeploy import LmDeploy
from gpuledger.engines.ollama import Ollama
from gpuledger.engines.parsing.container import NVIDIA_VISIBLE, ContainerRun, Image, read_run
from gpuledger.engines.parsing.flags import model_name
from gpuledger.engines.parsing.prefixes import Invocation, unwrap
from gpuledger.engines.parsing.shell import is_assignment
from gpuledger.engines.sglang import Sglang
from gpuledger.engines.tei import Tei
from gpuledger.engines.tensorrt import TensorRt
from gpuledger.engines.tgi import Tgi
from gpuledger.engines.unknown import Unknown
from gpuledger.engines.vllm import Vllm
from gpuledger.errors import CommandError
from gpuledger.gpus.model import Device
from gpuledger.gpus.selection import ORDER, VISIBLE, find_devices

_TEI = re.compile(r"text-embeddings-router(-[0-9]+)?")  # one image has a build for each GPU family
# CUDA shows no GPU for any value that names none. These are the ones that people mean.
_NO_GPUS = ("", "-1", "none", "void", "nodevfiles")

# Reads an edited argv, with more variables in its environment.
_Reread = Callable[[list[str], Mapping[str, str]], "Command"]


class Command:
    """A parsed command line. Its `repr` shows no arguments, since they may hold API keys."""

    def __init__(
        self, argv: list[str], leading: dict[str, str], found: Invocation, reread: _Reread
    ) -> None:
        self._argv, self._leading, self._found, self._reread = argv, leading, found, reread
        self.is_direct = not found.has_prefix  # the engine is the process that these words start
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
        return self._with_arguments(setting.args), {**self._leading, **setting.environ}

    def shown(self, devices: Sequence[Device]) -> Sequence[Device]:
        """Return those of the machine's GPUs that CUDA_VISIBLE_DEVICES will choose among."""
        return devices

    def given(self, variables: Mapping[str, str]) -> "Command":
        """Return the command as it reads once the wrapper has added these variables."""
        return self._reread(self._argv, variables)

    def _with_arguments(self, arguments: Sequence[str]) -> list[str]:
        found = self._found
        return found.rewrite({-1: [found.words[-1], *arguments]} if arguments else {})


class ContainerCommand(Command):
    """A `docker run`. Its engine and its environment are those inside the container."""

    def __init__(
        self,
        argv: list[str],
        leading: dict[str, str],
        outside: Invocation,
        reread: _Reread,
        run: ContainerRun,
        image: Image | None,
    ) -> None:
        self.outside, self.run = outside, run
        # An image that is not known may show the container every GPU, as NVIDIA's do.
        defaults = image or Image(variables=[f"{NVIDIA_VISIBLE}=all"])
        self._entrypoint, arguments = run.program(defaults)
        inside = unwrap([*self._entrypoint, *arguments], run.environ(defaults, outside))
        inside.reads_files = False
        super().__init__(argv, leading, inside, reread)
        self._gpus = run.gpus(self.environ)
        if isinstance(self.engine, Unknown):
            # Until the runtime knows the word as an image, it could be a misplaced API key.
            name = image and model_name(f"/{run.image.partition('@')[0]}")
            self.engine = Unknown(inside, name or "container")
        self.config_key = hashlib.sha256(ascii((run.image, self.config_key)).encode()).hexdigest()

    @property
    def hides_gpus(self) -> bool:
        return self._gpus == [] or super().hides_gpus

    def accepts(self, setting: Setting) -> bool:
        if not super().accepts(setting):
            return False
        return self._with_arguments(setting.args)[: len(self._entrypoint)] == self._entrypoint

    def launch(self, setting: Setting | None) -> tuple[list[str], dict[str, str]]:
        if setting is None or not self.accepts(setting):
            return list(self._argv), dict(self._leading)
        arguments = self._with_arguments(setting.args)[len(self._entrypoint) :]
        return self._edited(_env_options(setting.environ), arguments), dict(self._leading)

    def shown(self, devices: Sequence[Device]) -> Sequence[Device]:
        if self._gpus is None:
            return devices
        named = [find_devices(devices, entry) for entry in self._gpus]
        if not named or any(len(fitting) != 1 for fitting in named):
            raise CommandError(
                f"the container is not given GPUs that are among the {len(devices)} here:"
                " check the --gpus or --device of its `run`"
            )
        return [device for device in devices if [device] in named]

    def given(self, variables: Mapping[str, str]) -> Command:
        return self.adding(*_env_options(variables))

    def adding(self, *options: str) -> Command:
        """Return the command with these options of `run` after its own."""
        return self._reread(self._edited(options, self.run.arguments), {})

    def _edited(self, options: Sequence[str], arguments: Sequence[str]) -> list[str]:
        count = len(self.run.arguments)
        tail = [self.run.image, *arguments]
        if self.outside.words[-count - 2] == "--":
            count, tail = count + 1, ["--", *tail]
        edits: dict[int, list[str]] = {at: [] for at in range(-count, 0)}
        return self.outside.rewrite({**edits, -count - 1: [*options, *tail]})


def read_command(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    reads_files: bool = True,
    folder: str = "",
    image: Image | None = None,
) -> Command:
    """Read what follows `--`. Raises CommandError if it can never work under the wrapper.

    `folder` is the command's working directory. `image` is that of a `docker run`, if it is known.
    """
    words, leading = list(argv), {}
    while words and (is_assignment(words[0]) or words[0] == "exec"):
        name, equals, value = words.pop(0).partition("=")
        if equals:
            leading[name] = value
    if not words:
        raise CommandError("there is no program to run: put the engine's command after --")

    def reread(edited: list[str], variables: Mapping[str, str]) -> Command:
        whole, merged = [*argv[: -len(words)], *edited], {**environ, **variables}
        return read_command(whole, merged, reads_files=reads_files, folder=folder, image=image)

    found = unwrap(words, {**environ, **leading}, folder)
    found.reads_files = reads_files
    if found.program in ("srun", "sbatch"):
        raise CommandError(
            f"{found.program} would start the engine where the wrapper cannot follow it. Put the"
            " wrapper after it: srun [OPTIONS] gpuledger run -- COMMAND"
        )
    if run := read_run(found):
        return ContainerCommand(words, leading, found, reread, run, image)
    return Command(words, leading, found, reread)


def _env_options(variables: Mapping[str, str]) -> list[str]:
    return [f"--env={name}={value}" for name, value in variables.items()]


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
