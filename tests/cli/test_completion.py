import subprocess

import pytest

from gpuledger.cli import COMMANDS, main
from tests.programs import program


@pytest.mark.parametrize(
    ("line", "expected"),
    [("gpuledger rese", ["reserve"]), ("gpuledger run --kee", ["--keep-room"])],
)
def test_bash_completes_commands_and_options(capsys, line, expected):
    assert main(["completion", "bash"]) == 0
    ask = f"""
        COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        $(complete -p gpuledger | grep -o '_shtab[^ ]*'); echo "${{COMPREPLY[@]}}"
    """
    script = capsys.readouterr().out + ask
    assert subprocess.check_output(["bash"], input=script, text=True).split() == expected


def test_zsh_accepts_its_script(capsys):
    assert main(["completion", "zsh"]) == 0
    script = capsys.readouterr().out
    assert "--keep-room" in script
    subprocess.run([program("zsh"), "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_ends_with_an_example(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"example:\n  gpuledger {command} " in capsys.readouterr().out
