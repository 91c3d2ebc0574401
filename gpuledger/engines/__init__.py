"""What each engine's flags, fraction, readiness and log lines mean."""

from gpuledger.engines.command import Command, read_command
from gpuledger.engines.interface import Demand, Engine, Probe, Progress, Setting

__all__ = ["Command", "Demand", "Engine", "Probe", "Progress", "Setting", "read_command"]
