"""Knows each engine's flags, memory fraction, readiness signs and log lines.

`read_command` turns a command line into a `Command`, whose `engine` answers the wrapper's
questions. interface.py lists those questions. Each engine has one module, and parsing/ has their
shared helpers. docs/engines.md says how to add an engine.
"""

from gpuledger.engines.command import Command, ContainerCommand, read_command
from gpuledger.engines.interface import Demand, Engine, Probe, Progress, Setting
from gpuledger.engines.parsing.container import Image

__all__ = [
    "Command",
    "ContainerCommand",
    "Demand",
    "Engine",
    "Image",
    "Probe",
    "Progress",
    "Setting",
    "read_command",
]
