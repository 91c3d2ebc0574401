"""A store that a released daemon wrote opens whole in today's daemon.

Many stored fields never reach the API, so the store is checked twice. A daemon saves the whole
ledger when it starts. With no driver it has nothing new to say, so what it saves is what it has
understood, and that is compared with the release's rows. Then, with the driver, its answers are
compared with the release's.
"""

import contextlib
import json
import shutil
import sqlite3

from tests.harness import needs_namespaces, until
from tests.released.scene import CARDS, FLAGS, Scene
from tests.released.versions import GIB, TODAY, call, stop

pytestmark = needs_namespaces

TABLES = {"leases": "id", "books": "gpu", "usual": "config_key"}
NO_DRIVER = {"GPULEDGER_SIM_DIR": "/nonexistent"}
HISTORY = "/v1/history?limit=1000&points=2000"
ABSENT = object()


def test_a_released_store_opens_whole(release, first_release, make_host, tmp_path):
    """One test with several parts, as the store takes 10 s to write."""
    host = make_host(*CARDS)
    scene = Scene(host, release)
    for name in ("expired", "orphaned"):  # their drains give up, and leave a record of the memory
        scene.wait(name, state="ended")
    leases = {name: scene.get(name) for name in scene.leases}
    history = call(host, "GET", HISTORY)
    stop(host)
    store = shutil.copytree(host.state_dir, tmp_path / "store")
    rows = read_rows(store)

    assert differences(kept_part(rows), saved_again(TODAY, host, store)) == []

    if release == first_release:
        check_that_every_field_is_compared(release, rows)
        check_that_renames_are_found(release.edited(tmp_path, *RENAMES), host, store, rows)

    restore(host, store)
    TODAY.serve(host, *FLAGS)
    check_leases(scene, leases)
    check_history(host, history, store)
    check_that_work_goes_on(scene)


def check_leases(scene, before):
    states = {"queued", "starting", "running", "draining", "ended", "refused"}
    assert {lease["state"] for lease in before.values()} == states
    for name, old in before.items():
        new = scene.get(name)
        assert new["state_seconds"] >= old.pop("state_seconds") - 2, name  # stored once a second
        if old["state"] == "starting":
            assert new["turn_seconds"] >= old.pop("turn_seconds") - 2
        if old["state"] == "queued":  # these are worked out afresh
            del old["reason"], old["blocked_by"]
        for field in ("used_bytes", "estimated_bytes"):  # versions may book a context's cost apart
            for lease in (old, new):
                lease[field] = {gpu: n and round(n / GIB) for gpu, n in lease[field].items()}
        del old["ttl_seconds"]  # the daemon's flag
        assert differences(old, new, (name,)) == []
    assert list(before["lingering"]["used_bytes"].values()) == [3]
    assert list(before["estimated"]["estimated_bytes"].values()) == [2]


def check_history(host, before, store):
    after = call(host, "GET", HISTORY)
    assert {entry["kind"] for entry in before["entries"]} == {"turn", "refusal", "finding"}
    for entry in before["entries"]:
        if entry["ended_at"] is None:  # an open finding is closed at a restart
            del entry["ended_at"]
        assert any(not differences(entry, new) for new in after["entries"]), entry
    for gpu, samples in before["memory"].items():
        for sample in samples:
            assert any(not differences(sample, new) for new in after["memory"][gpu]), sample

    # A field with its default is left out, and would not have been compared.
    optional = {"code", "severity", "turn", "outcome", "verdict", "peak_bytes", "kv_cache_bytes"}
    assert optional | {"claimed_bytes"} <= {p[-1] for p in paths(before["entries"]) if p}
    assert {"claimed_bytes", "estimated"} <= {p[-1] for p in paths(before["memory"]) if p}

    with connect(store) as db:
        (saved_at,) = db.execute("SELECT value FROM meta WHERE key = 'saved_at'").fetchone()

    def shows_the_outage():
        samples = call(host, "GET", HISTORY)["memory"][host.gpus[0]]
        return (saved_at, None) in [(sample["at"], sample["used_bytes"]) for sample in samples]

    until(shows_the_outage, 30)


def check_that_work_goes_on(scene):
    host, disturbed_id = scene.host, scene.leases["disturbed"]["id"]
    fields = {"fraction": 0.25, "config_key": "model", "labels": {"team": "speech"}}
    scene.ask(scene.engine, "disturbed", 2, key="once", **fields)
    assert scene.leases["disturbed"]["id"] == disturbed_id

    ended = scene.change("POST", "starting", "/ready")  # with the released daemon's token
    moved = [(m["lease"], m["bytes"], m["peak_bytes"]) for m in ended["disturbances"] if m["pid"]]
    assert (ended["verdict"], moved) == ("disturbed", [("neighbour", GIB, 3 * GIB)])
    scene.wait("neighbour", state="starting", claimed_bytes={host.gpus[3]: 5 * GIB})

    scene.engine.hold(5, 0)
    scene.wait("successor", state="starting")

    scene.start(scene.idle, "again", 2, bytes=GIB, config_key="model")
    assert scene.get("again")["usual_kv_cache_bytes"] == 3 * GIB

    scene.ask(scene.idle, "too-large", 2, bytes=40 * GIB)
    repeats = "/v1/history?lease=too-large"
    until(lambda: [entry["count"] for entry in call(host, "GET", repeats)["entries"]] == [2], 30)


# Each has a default, and the API shows none of them.
RENAMES = [
    ("core/books.py", "grown_bytes", "growth_bytes"),
    ("core/audit.py", "crowd_peak_bytes", "small_peak_bytes"),
    ("core/lease.py", "    unquiet_since:", "    restless_since:"),
    (
        "core/lease.py",
        "    drain: Drain | None = None",
        "    drain: Drain | None = None; new: int = 0",
    ),
]


def check_that_renames_are_found(altered, host, store, rows):
    """The control: a daemon that has renamed three fields, and added one."""
    found = differences(kept_part(rows), saved_again(altered, host, store))
    assert {path[-1] for path, _, _ in found} == {
        "grown_bytes",
        "crowd_peak_bytes",
        "unquiet_since",
    }


def check_that_every_field_is_compared(release, rows):
    """A field that is in no row, because what holds it is null, could be renamed unnoticed."""
    declared = {tuple(path) for path in release.script("_stored_fields.py")}
    names = {name for path in declared for name in path}
    compared = {tuple(key for key in path if key in names) for path in paths(kept_part(rows))}
    assert len(declared) > 150
    assert declared - compared == set()


def kept_part(rows):
    """The rows, less what a daemon with no driver is right to change."""
    rows = json.loads(json.dumps(rows))
    for lease in rows["leases"].values():
        if lease["state"] == "queued":  # it now waits for a reading
            del lease["reason"], lease["unquiet_since"]
        if lease["state"] == "starting":  # the restart is a gap in its readings
            del lease["turn"]["gap"]
        if lease["state"] == "draining":  # its memory is followed afresh
            del lease["drain"]["held_bytes"], lease["drain"]["fell_at"]
    return rows


def saved_again(version, host, store):
    """Return the rows once this version has read them and written each one back."""
    restore(host, store)
    with connect(host.state_dir) as db, db:
        for table in TABLES:  # a mark that JSON ignores, and that a new row does not have
            db.execute(f"UPDATE {table} SET body = ' ' || body")
    version.serve(host, *FLAGS, env=NO_DRIVER)

    def is_marked():
        with connect(host.state_dir) as db:
            return any(
                db.execute(f"SELECT 1 FROM {t} WHERE body LIKE ' %'").fetchone() for t in TABLES
            )

    until(lambda: not is_marked(), 30)
    stop(host)
    return read_rows(host.state_dir)


def restore(host, store):
    shutil.rmtree(host.state_dir)
    shutil.copytree(store, host.state_dir)


def connect(folder):
    return contextlib.closing(sqlite3.connect(folder / "ledger.db"))


def read_rows(folder):
    with connect(folder) as db:
        rows = {
            table: {
                k: json.loads(body) for k, body in db.execute(f"SELECT {key}, body FROM {table}")
            }
            for table, key in TABLES.items()
        }
    for books in rows["books"].values():
        books.get("seen", []).sort()  # a set
    return rows


def differences(old, new, path=()):
    """Return each path, old value and new value where `new` lacks or alters a part of `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, ABSENT)) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = [(index, value, new[index]) for index, value in enumerate(old)]
    else:
        return [] if old == new else [(path, old, "absent" if new is ABSENT else new)]
    return [found for key, *values in pairs for found in differences(*values, (*path, key))]


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths(part, (*path, key))
