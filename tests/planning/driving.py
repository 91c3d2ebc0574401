"""Short ways to ask the planner, as a library and as a command."""

import contextlib
import io
import json
import os
import shlex
from typing import NamedTuple

from gpuledger import cli
from gpuledger.engines import read_command
from gpuledger.gpus.model import Gpu
from gpuledger.planning.model.locate import read_model
from gpuledger.planning.vllm.deployment import Deployment
from gpuledger.planning.vllm.footprint import estimate_footprint
from gpuledger.planning.vllm.releases import NEWEST
from gpuledger.planning.vllm.settings import read_settings
from gpuledger.units import GIB

CARD = Gpu("GPU-0", 0, "a card", 24 * GIB)


def serve(model, flags=""):
    return read_command(["vllm", "serve", str(model), *shlex.split(flags)], os.environ)


def footprint_of(model, flags="", version=NEWEST, card=CARD):
    settings = read_settings(serve(model, flags), version)
    checkpoint = read_model(settings.source, may_ask_hub=False)
    return estimate_footprint(Deployment(settings, checkpoint, card))


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def engines(self):
        return json.loads(self.out)["engines"]

    @property
    def engine(self):
        (only,) = self.engines
        return only


def plan(words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = cli.main(["plan", *shlex.split(words)])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())
