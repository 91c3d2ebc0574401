"""What all commands share: help, switches in variables, and the terminal's encoding."""

import re

import pytest

from gpuledger import cli
from gpuledger.api.environment import is_disabled
from gpuledger.cli import serve
from gpuledger.units import GIB
from tests.daemon.holders import holder
from tests.harness import until


def test_help_with_a_commands_name_gives_that_commands_help(make_host):
    host = make_host()
    commands = re.findall(r"^  ([a-z]+) ", host.cli("help").stdout, re.MULTILINE)
    assert {"run", "serve", "turn"} < set(commands)
    for command in commands:
        result = host.cli("help", command)
        assert result.returncode == 0
        assert result.stdout.startswith(f"usage: gpuledger {command} ")


def test_help_with_an_unknown_name_lists_the_commands(capsys):
    assert cli.main(["help", "strat"]) == 2
    assert "no command is called 'strat': choose from serve" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "meaning"), [("1 true yes on ON", True), ("0 false no off Off", False)]
)
def test_all_switches_take_the_same_words(words, meaning, monkeypatch):
    for word in words.split():
        for name in ("SIMULATE", "EXPOSE_PROCESSES", "DISABLE"):
            monkeypatch.setenv(f"GPULEDGER_{name}", word)
        args = serve._parse([])
        assert (args.simulate, args.expose_processes, is_disabled()) == (meaning,) * 3


@pytest.mark.parametrize("flag", ["--reserve", "--sim-gpus"])
@pytest.mark.parametrize("mistake", ["0=2GiB", "10%", "2", "rest", "1.2.3GiB", "12G"])
def test_an_error_about_a_size_offers_only_sizes_that_the_flag_takes(flag, mistake, capsys):
    with pytest.raises(SystemExit):
        serve._parse([flag, mistake])
    advice = capsys.readouterr().err.partition(": write ")[2].partition(" (see")[0]
    for offered in re.split(", | or ", advice):
        serve._parse([flag, offered])


def test_what_the_terminals_encoding_lacks_is_spelled_out(host):
    other = holder(host)
    other.eval(r"open('/proc/self/comm', 'wb').write('caf\xe9'.encode())")
    other.take(2 * GIB)
    until(lambda: host.gpu()["processes"])
    for command in ("status", "top"):
        result = host.cli(command, env={"PYTHONIOENCODING": "ascii"})
        assert (result.returncode, result.stderr) == (0, "")
        assert r"caf\xe9" in result.stdout


@pytest.mark.parametrize("args", [("run", "--name", "x"), ("turn", "chat", "--claim", "1GiB")])
def test_help_after_other_options_gives_the_commands_help(make_host, args):
    result = make_host().cli(*args, "--help")
    assert result.returncode == 0
    assert f"usage: gpuledger {args[0]}" in result.stdout
