"""Reads the GPUs for the daemon, through a child process that may hang or crash.

readings    the interface: a poll goes in, and readings come out within a deadline
supervisor  replaces a child that fails, and quarantines the card that it failed on
link        the daemon's end of one child
messages    what passes between the two ends
child       the child's end, which calls a `gpus.backend.Backend`
"""
