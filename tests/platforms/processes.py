"""Runs the suite's commands and servers, and waits for what they do."""

import contextlib
import subprocess
import time

from tests.platforms.supplies import LOGS

# Generous, as the Kubernetes node's processor is emulated.
PATIENCE_SECONDS = 600


class Failed(AssertionError):
    """A command exited with a status other than 0."""

    def __init__(self, command, status, output):
        super().__init__(f"exit status {status} from: {command}\n{output}")
        self.status, self.output = status, output


def run(*argv, **options):
    """Run a command, and return its standard output."""
    done = subprocess.run(argv, capture_output=True, text=True, **{"input": ""} | options)
    if done.returncode:
        command = options.get("input") or " ".join(map(str, argv))
        raise Failed(command, done.returncode, done.stdout + done.stderr)
    return done.stdout


def eventually(condition, *, unless_dead=None):
    """Poll until the condition returns something true. A failed command counts as false."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        began = time.monotonic()
        try:
            if last := condition():
                return last
        except Failed as error:
            last = error
        if unless_dead:
            unless_dead.check()
        assert time.monotonic() < deadline, f"after {PATIENCE_SECONDS} s, still: {last}"
        # A slow poll is repeated less often, so that it leaves the node time for its work.
        time.sleep(min(0.2 + 4 * (time.monotonic() - began), 15))


class Server(subprocess.Popen):
    """A background process with a log of its own. It is killed at the end of its `with` block."""

    def __init__(self, name, argv, **options):
        self.name, self.log = name, LOGS / f"{name}.log"
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            super().__init__(argv, start_new_session=True, **streams | options)

    def check(self):
        """Fail, in the server's own words, if it has ended."""
        ended = self.poll() is not None
        assert not ended, f"{self.name} cannot run here. It said:\n{self.log.read_text()[-2000:]}"

    def __exit__(self, *_):
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            super().__exit__(None, None, None)
