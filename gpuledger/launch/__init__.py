"""The launch wrapper: get a lease, supervise the command, report.

wrapper     the course of a run, and signals
demand      what to ask for
admission   the wait for a turn, through the client's session
command     what the command is given after the grant
attempt     one run of the command, until it has gone (process/)
start       one start, until it is ready (readiness/) and has its verdict
following/  the engines that a script starts
container   the container of a `docker run`
"""

from gpuledger.errors import Failure
from gpuledger.launch.options import Options
from gpuledger.launch.process import execution, signals
from gpuledger.launch.process.subreaper import Subreaper
from gpuledger.linux import threads

__all__ = ["Options", "bypass", "run"]


def run(options: Options) -> int:
    """Run the command under a lease, and return the exit status. Call it before any thread."""
    inherited = execution.take_over(signals.RELAYED)
    threads.reserve_little()
    with Subreaper.fork(inherited) as keeper:
        # Imported after the fork: the keeper stays small, and asks NVML in the meantime.
        from gpuledger.launch.wrapper import Wrapper

        return Wrapper(options, inherited, keeper).run()


def bypass(argv: list[str]) -> Failure:
    """Become the command. Returns only to say why it could not."""
    argv, variables = execution.split_assignments(argv)
    try:
        execution.execute(argv, execution.original_environ() | variables)
    except OSError as error:
        return Failure.cannot_execute(argv[0], error.errno or 0)
