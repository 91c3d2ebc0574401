"""The launch wrapper: get a lease, supervise the command, report.

    wrapper   holds the lease, relays output and signals (supervisor.py)
      keeper  is the command's parent, and outlives a killed wrapper to stop it (keeper.py)
        the command and its workers

plan.py decides what to ask for and what the command is given; admission.py waits for the turn;
readiness.py says when the turn is over; tenure.py keeps the lease for as long as the command runs.
"""

from gpuledger.launch.options import Failure, Options
from gpuledger.launch.process import execution
from gpuledger.launch.process.subreaper import Subreaper

__all__ = ["Failure", "Options", "bypass", "run"]


def run(options: Options) -> int:
    """Run the command under a lease, and return the exit status. Call it before any thread."""
    inherited = execution.take_over()
    with Subreaper.fork(inherited) as keeper:
        # Imported after the fork: the keeper stays small, and asks NVML in the meantime.
        from gpuledger.launch.wrapper import Wrapper

        return Wrapper(options, inherited, keeper).run()


def bypass(argv: list[str]) -> Failure:
    """Become the command. Returns only to say why it could not."""
    environ = execution.original_environ()
    while len(argv) > 1 and "=" in argv[0] and argv[0].partition("=")[0].isidentifier():
        name, _, environ[name] = argv[0].partition("=")
        argv = argv[1:]
    try:
        execution.execute(argv, environ)
    except OSError as error:
        return Failure.cannot_execute(argv[0], error.errno or 0)
