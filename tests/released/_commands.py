"""Prints the surface of the command line, as surface.py describes it. It needs a running daemon.

Each `python -m gpuledger ...` runs in a fork of this process, so that modules are imported once.
"""

import contextlib
import gc
import importlib
import io
import json
import os
import re
import runpy
import shlex
import signal
import sys
import tempfile

import pynvml  # noqa: F401 (each wrapper's NVML child would import it)

folder, lease, only = sys.argv[1:]
offers = set()

NO_DAEMON = {"GPULEDGER_SOCKET": f"{folder}/nobody/socket"}
STATUSES = [
    ("--version", {}),
    ("unheard-of", {}),
    ("run --claim 1GiB -- sh -c 'exit 7'", {}),
    ("run --claim 1GiB -- sh -c 'kill $$'", {}),
    ("run --claim 20GiB --wait 0s -- true", {}),
    ("run --claim 20GiB --dry-run -- true", {}),
    ("run --claim 900GiB -- true", {}),
    ("run --claim 900GiB -- true", {"GPULEDGER_DISABLE": "1"}),
    ("run -- /dev/null", {}),
    ("run -- unheard-of", {}),
    ("run --require-daemon --connect-timeout 0s -- true", NO_DAEMON),
    (f"turn {lease} -- sh -c 'exit 7'", {}),
    (f"turn {lease} --claim 900GiB -- true", {}),
    (f"turn {lease} -- unheard-of", {}),
    ("turn unheard-of -- true", {}),
    ("turn unheard-of -- true", {"GPULEDGER_DISABLE": "1"}),
    (f"turn {lease} --require-daemon --connect-timeout 0s -- true", NO_DAEMON),
    (f"release {lease} --turn", {}),
    ("release unheard-of", {}),
    (f"release {lease} --connect-timeout 0s", NO_DAEMON),
    *((command, variables) for command in ("status", "history") for variables in ({}, NO_DAEMON)),
    ("top", {}),
    ("explain /dev/null", {}),
    ("explain /unheard-of", {}),
    ("doctor", NO_DAEMON | {"GPULEDGER_SIM_DIR": "/unheard-of"}),
    ("serve", {}),
    ("serve", NO_DAEMON | {"GPULEDGER_SIM_DIR": "/unheard-of"}),
    ("serve --simulate", NO_DAEMON | {"GPULEDGER_SIM_DIR": "/dev/null/cards"}),
]
LOG = "ValueError: No available memory for the cache blocks.\n"
IS_LOCKED = "! flock --nonblock {} true"


def main(arguments, module="gpuledger"):
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as end:
        return end.code or 0
    return 0


def run(arguments, variables=()):
    """Return the command's exit status and its output."""
    if not re.search(only, arguments):
        return None, "{}"
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as modules:
        gc.freeze()  # a collection in the fork would copy every page
        if (pid := os.fork()) == 0:
            try:
                os.environ.update(variables)
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                status = main(shlex.split(arguments))
                sys.stdout.flush()
                print(*sys.modules, file=modules, flush=True)
                os._exit(status)
            finally:
                os._exit(99)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        modules.seek(0)
        for name in [n for n in modules.read().split() if n not in sys.modules]:  # for later forks
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        output.seek(0)
        return status, output.read()


def help_of(*arguments, module="gpuledger"):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*arguments, "--help"], module)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return output.getvalue()


def describe_flags(command, text):
    """Return the flags in a help text, each with the name of its value."""
    flags = {}
    for spellings in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        flags.update(re.findall(r"(?:^|, )(-[\w-]+)(?: (\{.*?\}|[^\s,]+))?", spellings))
    for flag, value in flags.items():
        offers.add(f"{command} has {flag}{' VALUE' if value else ''}")
        for choice in value[1:-1].split(",") if value.startswith("{") else ():
            offers.add(f"{command} has {flag} {choice}")
    return flags


def describe_json(command, value, path=""):
    for item in value if isinstance(value, list) else ():
        describe_json(command, item, f"{path}[]")
    for key, item in value.items() if isinstance(value, dict) else ():
        if not key.startswith("GPU-"):
            offers.add(f"{command} prints {path}.{key}")
            describe_json(command, item, f"{path}.{key}")


def describe_variables_of_serve(flags):
    """A variable is read if a bad value is reported. Any text is a path, so those are used."""
    for flag, value in flags.items():
        variable = f"GPULEDGER_{flag[2:].upper().replace('-', '_')}"
        if value not in ("PATH", "DIR") and variable in run("serve", {variable: "?"})[1]:
            offers.add(f"serve reads {variable}")
    if os.path.exists(f"{folder}/other"):
        offers.add("serve reads GPULEDGER_STATE_DIR")
    for option in ("--pids=auto", "--pids=trust", "--pids=ignore", "--log-format=json"):
        offers.add(f"serve {option} exits with {run(f'serve {option}')[0]}")


def describe_what_the_command_gets():
    unleased = "run --claim 1GiB --connect-timeout 0s"
    for wrapper, variables in (("run --claim 1GiB", {}), (unleased, NO_DAEMON)):
        output = run(f"{wrapper} -- sh -c 'env; echo parent=$(cat /proc/$PPID/comm)'", variables)[1]
        for name in re.findall(r"^(GPULEDGER_\w+|parent=.*)", output, re.MULTILINE):
            offers.add(f"{wrapper} gives the command {name}")
    # Wrappers of different versions keep their starts apart through these locks.
    if run(f"{unleased} -- sh -c '{IS_LOCKED.format(f'{folder}/nobody')}'", NO_DAEMON)[0] == 0:
        offers.add("run locks the socket's folder")
    both = " && ".join(map(IS_LOCKED.format, ["/proc/$PPID", "/proc/$PPID/task"]))
    inner = f'{sys.executable} -m gpuledger run -- sh -c "{both}"'
    if run(f"run --claim 1GiB -- sh -c '{inner}'")[0] == 0:
        offers.add("a nested run locks the outer keeper's folders in /proc")
    with tempfile.NamedTemporaryFile() as file:
        run("run --claim 900GiB -- true", {"GPULEDGER_TERMINATION_LOG": file.name})
        if file.read():
            offers.add("run writes to GPULEDGER_TERMINATION_LOG")


os.environ.update(COLUMNS="500", GPULEDGER_LISTEN="off", GPULEDGER_STATE_DIR=f"{folder}/other")
commands = re.findall(r"^  ([a-z]+) ", help_of(), re.MULTILINE)
flags = {command: describe_flags(command, help_of(command)) for command in commands}
for command in commands:
    offers.add(f"{command} --unheard-of exits with {run(f'{command} --unheard-of')[0]}")
for command in ("hold", "vllm serve"):
    describe_flags(f"sim {command}", help_of(*command.split(), module="gpuledger.sim"))
describe_what_the_command_gets()
for arguments, variables in STATUSES:
    setting = "".join(f"{name}={value} " for name, value in variables.items()).replace(folder, "")
    offers.add(f"{setting}{arguments} exits with {run(arguments, variables)[0]}")
describe_variables_of_serve(flags["serve"])
with open(f"{folder}/engine.log", "w") as file:
    file.write(LOG)
for arguments in (
    "run --dry-run --json --memory 1GiB -- vllm serve model",
    f"explain --json {folder}/engine.log",
    "doctor --json",
):
    describe_json(arguments.split()[0], json.loads(run(arguments)[1]))

print(json.dumps({"offers": list(offers), "demands": {}}))
