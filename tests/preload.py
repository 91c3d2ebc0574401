"""The work that the fork server does once, for every command that `tests.forked` starts."""

import functools
import gc
import importlib

from gpuledger.daemon import launcher
from tests.forked import COMMANDS

for command in COMMANDS:
    importlib.import_module(f"gpuledger.cli.{command}")
launcher.build = functools.cache(launcher.build)
launcher.build()
gc.freeze()  # a collection in a fork would copy every page
