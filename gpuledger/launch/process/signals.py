"""Which signals are passed on to the command, and how the wrapper stops with its job."""

import signal

# Every signal but those that cannot be caught, that report the wrapper's own faults, or that stop
# a background job at the terminal.
RELAYED = frozenset(signal.valid_signals()) - {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
    signal.SIGPIPE,
    signal.SIGXFSZ,
    signal.SIGTTIN,
    signal.SIGTTOU,
}

_KEYS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_SI_KERNEL = 0x80


def is_keystroke(info: signal.struct_siginfo) -> bool:
    """Whether a key at the terminal sent the signal. The command then has its own copy."""
    return info.si_signo in _KEYS and info.si_code == _SI_KERNEL


def suspend() -> None:
    """Stop this process as SIGTSTP would have, so that the shell sees the job stop."""
    signal.raise_signal(signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
