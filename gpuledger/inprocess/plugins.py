"""The installed package's entry points, for a worker that lacks the wrapper's PYTHONPATH.

A Ray worker that was already running gets the wrapper's variables too late for PYTHONPATH to take
effect. These functions load the wrapper's own copy of the plugin. So the plugin always matches the
wrapper, whichever version is installed here.
"""

import importlib
import logging
import os
import sys

from gpuledger.correction.notes import FOLDER_VARIABLE, PACKAGE


def vllm() -> None:
    _register("vllm")


def sglang() -> None:
    _register("sglang")


def _register(engine: str) -> None:
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or not os.path.isdir(os.path.join(folder, PACKAGE)):
        return
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        importlib.import_module(f"{PACKAGE}.inprocess.{engine}").register()
    except Exception as error:  # vLLM would not catch it
        logging.getLogger("gpuledger").warning("gpuledger: not correcting: %r", error)
