"""Stores with a history of any size, in the rows of format 1, for tests and benchmarks."""

import contextlib
import json
import random
import sqlite3
from pathlib import Path

from gpuledger.units import GIB


@contextlib.contextmanager
def format_1(path):
    """A connection to an empty store with the released schema. It commits at the end."""
    path.parent.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
        for table in ("meta", "leases", "books", "usual", "entries", "samples"):
            db.execute(f"DELETE FROM {table}")
        yield db
        db.commit()


def add_samples(db, gpus, times, tenants=4, used_bytes=None):
    """A sample of each GPU at each time. `used_bytes(gpu, at)` may give None, for a gap."""
    rng = random.Random(0)
    used_bytes = used_bytes or (lambda _gpu, _at: rng.randrange(20 * GIB, 60 * GIB))
    held = [
        {"kind": "lease", "name": f"team-a/engine-{n}", "bytes": 3 * GIB, "claimed_bytes": 4 * GIB}
        for n in range(tenants)
    ]
    text = json.dumps(held, separators=(",", ":"))
    figures = ((gpu, at, used_bytes(gpu, at)) for at in times for gpu in gpus)
    rows = ((gpu, at, used, "[]" if used is None else text) for gpu, at, used in figures)
    db.executemany("INSERT INTO samples VALUES (NULL, ?, ?, ?, ?)", rows)


def add_turn(db, gpu, at, lease, verdict="clean", count=1, message="nothing else moved memory"):
    entry = {
        "kind": "turn",
        "started_at": at - 1,
        "ended_at": at,
        "first_at": at - 1,
        "count": 1,
        "lease": lease,
        "gpus": [gpu],
        "message": message,
        "turn": 1,
        "outcome": "ready",
        "verdict": verdict,
        "disturbances": [],
        "claimed_bytes": {gpu: 4 * GIB},
    }
    gpus = f",{gpu},"
    db.execute(
        "INSERT INTO entries VALUES (NULL, 'turn', ?, ?, ?, '', NULL, ?, ?, ?, ?)",
        (lease, gpus, f"turn {lease} None {gpus}", at - 1, at, count, json.dumps(entry)),
    )
