"""`gpuledger completion`: the script that completes commands and options in a shell."""

import argparse
import importlib
from collections.abc import Sequence

import shtab

from gpuledger.cli import COMMANDS
from gpuledger.cli.arguments import Parser

_PATHS = {"FILE": shtab.FILE, "PATH": shtab.FILE, "DIR": shtab.DIRECTORY}


def make_parser() -> Parser:
    parser = Parser(
        "completion",
        "Print the script that completes gpuledger's commands and options.",
        example="bash > ~/.local/share/bash-completion/completions/gpuledger",
    )
    parser.add_argument("shell", choices=("bash", "zsh"), help="the shell")
    return parser


def main(argv: Sequence[str]) -> int:
    shell = make_parser().parse_args(argv).shell
    top = argparse.ArgumentParser("gpuledger")
    commands = top.add_subparsers(parser_class=argparse.ArgumentParser)
    for name, purpose in COMMANDS.items():
        parser = importlib.import_module(f"gpuledger.cli.{name}").make_parser()
        for action in parser._actions:
            if action.metavar in _PATHS:
                action.complete = _PATHS[action.metavar]
        commands.add_parser(name, help=purpose, parents=[parser], add_help=False)
    print(shtab.complete(top, shell))
    return 0
