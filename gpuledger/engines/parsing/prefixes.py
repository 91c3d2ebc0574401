"""Finds the real program behind a command's prefixes: env, nice, uv run, python -m, sh -c."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.engines.parsing.shell import Word, is_assignment, split_script

_PYTHON = re.compile(r"python(3(\.[0-9]+)?t?)?")
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_SHELL_OPTION = re.compile(r"-[celuxv]+|--(login|noprofile|norc|posix)")
_SET_OPTIONS = re.compile(r"set( [-+][euxv]*o (pipefail|errexit|nounset|xtrace)| [-+][euxv]+)+")
_MOST_PREFIXES = 32

Edits = Mapping[int, Sequence[str]]


@dataclass
class Invocation:
    """The program that a command line finally runs, with its environment and directory."""

    words: list[str]
    environ: dict[str, str]
    # Returns the whole argv, with new words in place of those at these indices from the end.
    rewrite: Callable[[Edits], list[str]]
    sets: set[str] = field(default_factory=set)  # variables that the prefixes set or unset
    inherits: bool = True  # false after `env -i`
    folder: str = ""  # its working directory, relative to ours
    python: str | None = None  # the interpreter, where one is named
    on_path: bool = True  # false under uv or conda, which choose an environment themselves
    has_prefix: bool = False
    opaque: bool = False  # the words come from a shell string that could not be parsed
    reads_files: bool = True  # false if the files that it names are not this process's to read

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0]) if self.words else ""

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def enter(self, folder: str) -> None:
        self.folder = self.path(folder)

    def assign(self, word: str) -> None:
        name, _, value = word.partition("=")
        self.environ[name] = value
        self.sets.add(name)

    def unset(self, name: str) -> None:
        self.environ.pop(name, None)
        self.sets.add(name)


class _Prefix(NamedTuple):
    """A program that runs the rest of its arguments. Parsing stops at an unlisted option."""

    switches: str = ""
    valued: str = ""
    operands: int = 0
    on_path: bool = True
    paired: str = ""  # options that take two words


_Options = list[tuple[str, str]]

_UV = _Prefix(
    "-q -v -n -U --quiet --verbose --no-sync --frozen --locked --active --no-project --isolated"
    " --offline --no-cache --no-dev --all-extras --all-groups --exact --no-progress --no-env-file",
    "-p -w --python --with --with-requirements --from --extra --group --project --package"
    " --directory --index --index-url --extra-index-url --torch-backend --prerelease",
    on_path=False,
)
_CONDA = _Prefix("--no-capture-output --live-stream", "-n -p --name --prefix --cwd", on_path=False)
# The options that name other hosts are left out.
_MPI = _Prefix(
    "--allow-run-as-root --oversubscribe -oversubscribe --tag-output --use-hwthread-cpus",
    "-n -np --np -c -x --bind-to -bind-to --map-by -map-by",
    paired="--mca -mca",
)
_PREFIXES = {
    "chrt": _Prefix("-b -f -i -o -r --batch --fifo --idle --other --rr", operands=1),
    "conda run": _CONDA,
    "dumb-init": _Prefix("-c -v --single-child --verbose", "-r --rewrite"),
    "env": _Prefix("- -i --ignore-environment", "-u --unset -C --chdir"),
    "exec": _Prefix(),
    "ionice": _Prefix("-t --ignore", "-c -n --class --classdata"),
    "mamba run": _CONDA,
    "micromamba run": _CONDA,
    "mpiexec": _MPI,
    "mpirun": _MPI,
    "nice": _Prefix(" ".join(f"-{n}" for n in range(20)), "-n --adjustment"),
    "nohup": _Prefix(),
    "numactl": _Prefix(
        "-a -b -l --all --balancing --localalloc",
        "-C -N -i -m -p --physcpubind --cpunodebind --interleave --membind --preferred",
    ),
    "poetry run": _Prefix(on_path=False),
    "stdbuf": _Prefix(valued="-i -o -e --input --output --error"),
    "taskset": _Prefix("-a -c --all-tasks --cpu-list", operands=1),
    "time": _Prefix("-p -v --verbose"),
    "timeout": _Prefix("--foreground --preserve-status", "-k -s --kill-after --signal", 1),
    "tini": _Prefix("-g -s -v -w", "-e -p"),
    "trtllm-llmapi-launch": _Prefix(),
    "uv run": _UV,
    "uv tool run": _UV,
    "uvx": _UV,
}


def unwrap(argv: Sequence[str], environ: Mapping[str, str], folder: str = "") -> Invocation:
    """Skip every known prefix, and stop at the first word that is not one."""

    def rewrite(edits: Edits) -> list[str]:
        return [new for at, word in enumerate(argv, -len(argv)) for new in edits.get(at, [word])]

    found = Invocation(list(argv), dict(environ), rewrite, folder=folder)
    for _ in range(_MOST_PREFIXES):
        if found.opaque or not (_enter_shell(found) or _skip_prefix(found)):
            break
        found.has_prefix = True
    if _PYTHON.fullmatch(found.program):
        _skip_python(found)
    return found


def _skip_prefix(found: Invocation) -> bool:
    for length in (1, 2, 3):
        if prefix := _PREFIXES.get(" ".join([found.program, *found.words[1:length]])):
            break
    if not prefix or not (parsed := _options(found.words[length:], prefix)):
        return False
    options, rest = parsed
    if found.program == "env":
        rest = _apply_env(found, options, rest)
    for name, value in options:
        if name in ("--chdir", "--cwd", "--directory") or (found.program, name) == ("env", "-C"):
            found.enter(value)
        elif prefix is _MPI and name == "-x" and "=" in value:
            found.assign(value)
    found.on_path &= prefix.on_path
    found.words = rest[prefix.operands :]
    return True


def _options(words: list[str], prefix: _Prefix) -> tuple[_Options, list[str]] | None:
    """Return a prefix's options and the words after them, or None if an option is unknown."""
    options: _Options = []
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        is_whole = word[:2] == "--" or word in prefix.valued.split()
        name, _, value = word.partition("=") if is_whole else (word[:2], "", word[2:])
        if word in prefix.switches.split():
            options.append((word, ""))
        elif word in prefix.paired.split():
            del rest[:2]
        elif name in prefix.valued.split() and rest and not (name == word and rest[0][:2] == "--"):
            options.append((name, rest.pop(0) if name == word else value))
        else:
            return None
    return options, rest


def _apply_env(found: Invocation, options: _Options, rest: list[str]) -> list[str]:
    for name, value in options:
        if name in ("-u", "--unset"):
            found.unset(value)
        elif name in ("-", "-i", "--ignore-environment"):
            found.environ.clear()
            found.inherits = False
    while rest and "=" in rest[0]:
        found.assign(rest.pop(0))
    return rest


def _skip_python(found: Invocation) -> None:
    """Skip the interpreter and its options, so that the script or module is the program."""
    rest = found.words[1:]
    while rest and rest[0].startswith("-"):
        match = re.fullmatch(r"-[bBdEIOPqsSuv]*(?:([mWX])(.*))?", rest.pop(0))
        if not match:
            return
        if match[2]:
            rest.insert(0, match[2])
        if match[1] == "m":
            break
        if match[1]:
            rest = rest[1:]
    found.python, found.words = found.words[0], rest


def _enter_shell(found: Invocation) -> bool:
    """Step into `sh -c SCRIPT`, where the script is the command's last word."""
    if found.program not in _SHELLS or len(found.words) < 3:
        return False
    options = re.sub(r"o pipefail\b", "e", " ".join(found.words[1:-1])).split()
    if not all(map(_SHELL_OPTION.fullmatch, options)):
        return False
    if not any("c" in option and option[1] != "-" for option in options):
        return False
    script = found.words[-1]
    commands = split_script(script) or []
    preamble = [[word.text for word in command] for command in commands[:-1]]
    if not commands or not all(map(_is_preamble, preamble)):
        found.words, found.opaque = script.split(), True
        found.sets.update(re.findall(r"\b([A-Z_][A-Z0-9_]*)=", script))
        return True
    effects = {"export": found.assign, "unset": found.unset, "cd": found.enter}
    for name, *arguments in preamble:
        for argument in arguments if name in effects else ():
            effects[name](argument)
    _enter_command(found, script, commands[-1])
    return True


def _is_preamble(words: list[str]) -> bool:
    """Whether this command's whole effect on later commands is known."""
    match words:
        case ["export", *assignments]:
            return all(map(is_assignment, assignments))
        case ["unset", *names]:
            return all(name.isidentifier() for name in names)
        case ["cd", folder]:
            return not folder.startswith("-")
        case ["echo" | "mkdir" | "sleep" | "ulimit" | "umask", *_]:
            return True
    return _SET_OPTIONS.fullmatch(" ".join(words)) is not None


def _enter_command(found: Invocation, script: str, command: list[Word]) -> None:
    outer = found.rewrite

    def rewrite(edits: Edits) -> list[str]:
        text = script
        for at in sorted(edits, reverse=True):
            text = text[: command[at].start] + shlex.join(edits[at]) + text[command[at].end :]
        return outer({-1: [text]})

    while command and command[0].assigns:
        found.assign(command.pop(0).text)
    found.words = [word.text for word in command]
    found.rewrite = rewrite
