"""The error that both the engine adapters and the choice of GPUs raise."""


class CommandError(Exception):
    """The user's command cannot work as written. The message is one line, and includes the fix."""
