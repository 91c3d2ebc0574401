"""The work that the fork server does once, for every daemon that `tests.forked` starts."""

import functools
import gc

import gpuledger.cli.serve  # noqa: F401
import tests.forked  # noqa: F401
from gpuledger.daemon import launcher

launcher.build = functools.cache(launcher.build)
launcher.build()
gc.freeze()  # a collection in a fork would copy every page
