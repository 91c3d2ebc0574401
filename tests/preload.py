"""The work that the fork server does once, for every command that `tests.forked` starts."""

import functools
import gc
import importlib

from gpuledger.daemon import bundle
from tests.forked import COMMANDS

for command in COMMANDS:
    importlib.import_module(f"gpuledger.cli.{command}")
bundle.build = functools.cache(bundle.build)
bundle.build()
gc.freeze()  # a collection in a fork would copy every page
