"""What the commands' argument parsers have in common."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from gpuledger.cli import complain
from gpuledger.units import MOST_REQUESTS, parse_duration, parse_size

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. Flags cannot be abbreviated: a new flag could break that."""

    def __init__(
        self, command: str, description: str, usage: str | None = None, *, example: str = ""
    ) -> None:
        """`example` is the arguments of a typical call, for the end of the help."""
        super().__init__(f"gpuledger {command}", usage, description, allow_abbrev=False)
        self._example = example

    def format_help(self) -> str:
        example = f"\nexample:\n  {self.prog} {self._example}\n" if self._example else ""
        return super().format_help() + example  # not an epilog, which would be wrapped

    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see {self.prog} --help)")
        raise SystemExit(2)

    def add_socket(self) -> None:
        self.add_argument(
            "--socket",
            metavar="PATH",
            help="the daemon's socket (default: $GPULEDGER_SOCKET, else"
            " /run/gpuledger/gpuledger.sock)",
        )

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_duration(self, flag: str, name: str, default: float, purpose: str) -> None:
        """Add a flag that takes a time. Its value is stored as `NAME_seconds`."""
        dest, text = f"{name}_seconds", f"{purpose} (default: {default}s)"
        self.add_argument(
            flag, type=duration, default=default, dest=dest, metavar="TIME", help=text
        )

    def add_number(self, flag: str, bounds: tuple[int, int], default: int, purpose: str) -> None:
        """Add a flag that takes a whole number. `bounds` are the least and the most."""
        text = f"{purpose} (default: {default})"
        self.add_argument(flag, type=whole_number(*bounds), default=default, metavar="N", help=text)

    def add_requests(self) -> None:
        purpose = "how many requests of the full context must fit at once"
        self.add_number("--requests", (1, MOST_REQUESTS), 1, purpose)

    def parse_flags(self, flags: list[str], command: list[str], example: str) -> argparse.Namespace:
        """Parse the options before `--`. No error repeats the command, which may hold a key."""
        if not command and not {"-h", "--help"} & set(flags):
            self.error(f"put the command after --, as in: {self.prog} {example}")
        args, strays = self.parse_known_args(flags)
        if strays:
            self.error(f"{strays[0].partition('=')[0]!r} is not an option: a command's go after --")
        return args


def split_command(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split arguments at `--`, into the options and the command."""
    split = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:split]), list(argv[split + 1 :])


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser as an argparse type, so that the user sees its ValueError's message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return checked(read)


def read_positive_duration(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be longer than zero")
    return seconds


size = checked(parse_size)
duration = checked(parse_duration)
