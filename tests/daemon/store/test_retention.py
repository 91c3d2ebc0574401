"""Thinning, the roll-up of old history, and the bounds on a query."""

import bisect
import contextlib
import random
import re
import time
import tracemalloc
from collections import Counter

import pytest

from gpuledger.daemon.http.requests import HistoryQuery
from gpuledger.daemon.store import database
from gpuledger.daemon.store.history import queries, recorder, retention, thinning
from gpuledger.units import GIB, MIB
from tests.daemon.store import stores

HOUR, DAY = 3600, 86400
NOW = 20_000 * DAY + 12 * HOUR + 1800


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
def db(path, monkeypatch):
    """A store with a sixty-fourth of the real budgets, and a clock that stands at NOW."""
    for name in ("ROLL_UP_FROM_BYTES", "SUMMARISE_FROM_BYTES", "SAMPLES_BYTES", "ENTRIES_BYTES"):
        monkeypatch.setattr(retention, name, getattr(retention, name) // 64)
    set_clock(monkeypatch, NOW)
    with contextlib.closing(database.connect(path)) as db:
        db.execute("PRAGMA store.synchronous = OFF")
        yield db


def set_clock(monkeypatch, now):
    monkeypatch.setattr(time, "time", lambda: now)


def tidy(db, keeper=None):
    db.commit()
    for _ in (keeper or retention.Retention(db)).steps():
        assert not db.in_transaction
        db.execute("PRAGMA store.wal_checkpoint")  # it raises while a statement is open


def series(db, gpu):
    select = "SELECT at, used_bytes FROM samples WHERE gpu = ? ORDER BY at, id"
    return db.execute(select, (gpu,)).fetchall()


def in_force(points, at):
    return points[bisect.bisect_right(points, at, key=lambda point: point[0]) - 1][1]


def count(db, table):
    return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.mark.parametrize("seed", range(25))
def test_thinning_keeps_the_extremes_and_shows_no_figure_for_a_gap(seed):
    rng, at, points = random.Random(seed), NOW, []
    gap_share, most = rng.choice([0, 0.001, 0.05, 0.5]), rng.choice([1, 16, 600])
    for n in range(rng.choice([50, 900, 9000])):
        at += rng.choice([0.01, 2, 2, 2, 300])
        points.append((at, None if rng.random() < gap_share else rng.randrange(GIB), n, 100))
    kept = thinning.thin(points, most, most_bytes=30_000)
    assert len(kept) <= max(min(most, 300), 10)
    assert kept == sorted(set(kept) & set(points))
    assert (kept[0], kept[-1]) == (points[0], points[-1])
    for extreme in (min, max):
        before, after = (extreme(p[1] for p in x if p[1] is not None) for x in (points, kept))
        assert before == after
    assert all(in_force(kept, at) is None for at, used, *_ in points if used is None)
    assert thinning.thin(kept, most, most_bytes=30_000) == kept


def test_thinning_does_what_its_example_says():
    figures = [None if word == "-" else int(word) for word in "45-4-5496234"]
    kept = thinning.thin([(n / 10, used, n, 1) for n, used in enumerate(figures)], 1, 1)
    assert [point[1] for point in kept] == [4, None, 5, 9, 2, 4]


def test_a_query_keeps_a_short_spike_a_short_gap_and_the_latest_sample(path):
    now = int(time.time())
    spike, gap = now - 4223, now - 2001
    with stores.format_1(path) as db:
        used = {spike: 30 * GIB, gap: None}
        stores.add_samples(db, "g", range(now - 5000, now), 1, lambda _, at: used.get(at, GIB))
    samples = queries.read(path, HistoryQuery(points=50))["memory"]["g"]
    points = [(sample["at"], sample["used_bytes"]) for sample in samples]
    assert 20 <= len(points) <= 50
    assert [in_force(points, at) for at in (spike, gap, gap + 1)] == [30 * GIB, None, GIB]
    assert points[-1][0] == now - 1


def test_a_query_chooses_its_samples_from_the_index_alone(db, path, monkeypatch):
    statements, connect = [], database.connect_to_read

    def traced(path):
        reader = connect(path)
        reader.set_trace_callback(statements.append)
        return reader

    monkeypatch.setattr(database, "connect_to_read", traced)
    queries.read(path, HistoryQuery(gpu="a", points=600))
    (scan,) = (statement for statement in statements if statement.endswith("ORDER BY at, id"))
    ((*_, plan),) = db.execute(f"EXPLAIN QUERY PLAN {scan}")
    assert "COVERING INDEX" in plan


def test_a_reply_is_bounded_in_bytes_and_says_that_entries_are_left_out(path):
    now, gpus = int(time.time()), "abcdefgh"
    with stores.format_1(path) as db:
        stores.add_samples(db, gpus, range(now - 1000, now), tenants=16)
        for n in range(400):
            stores.add_turn(db, "a", now - 500 + n, f"job-{n}", message="x" * 8000)
    past = queries.read(path, HistoryQuery(points=2000, limit=1000))
    assert all(100 < len(past["memory"][gpu]) < 3 * MIB / 8 / 1300 for gpu in gpus)
    assert past["truncated"]
    assert 200 < len(past["entries"]) < 2 * MIB / 8000
    assert past["entries"][0]["lease"] == "job-399"


def test_fifteen_days_of_churn_fit_with_every_days_peak_and_gap(db, monkeypatch):
    start, keeper = NOW - 14 * DAY, retention.Retention(db)
    peaks = {start + day * DAY + 4020: (70 + day) * GIB for day in range(14)}
    gaps = {start + day * DAY + 49_980: None for day in range(14)}
    rng, marked = random.Random(1), peaks | gaps

    def used_bytes(_gpu, at):
        return marked.get(at, rng.randrange(GIB, 60 * GIB))

    for begin in range(start, NOW, DAY):
        stores.add_samples(db, "ab", range(begin, begin + DAY, 60), 2, used_bytes)
        set_clock(monkeypatch, begin + DAY)
        tidy(db, keeper)
    written_bytes = 2 * 14 * DAY // 60 * 200
    pages, page_bytes = (
        db.execute(f"PRAGMA store.{x}").fetchone()[0] for x in ("page_count", "page_size")
    )
    assert pages * page_bytes < 2 * retention.SAMPLES_BYTES < written_bytes / 2
    for gpu in "ab":
        points = series(db, gpu)
        assert {at: in_force(points, at) for at in marked} == marked
        assert all(in_force(points, at + 60) for at in gaps)
        hours = Counter(at // HOUR for at, _ in points)
        assert len(hours) == 14 * 24 + 1
        assert hours[NOW // HOUR - 1] > 2 * hours[NOW // HOUR - 10] > 4 * hours[NOW // HOUR - 99]


def test_a_small_store_is_left_whole(db):
    stores.add_samples(db, "a", range(NOW - 9 * DAY, NOW - 9 * DAY + 1000, 2))
    for n in range(200):
        stores.add_turn(db, "a", NOW - 9 * DAY + n, f"job-{n}")
    tidy(db)
    assert (count(db, "samples"), count(db, "entries")) == (500, 200)


def test_many_samples_cost_no_entry(db):
    stores.add_samples(db, "a", range(NOW - 5 * HOUR, NOW, 2))
    for n in range(200):
        stores.add_turn(db, "a", NOW - 9 * DAY + n, f"job-{n}")
    tidy(db)
    assert count(db, "samples") < 1500
    assert count(db, "entries") == 200


def test_rows_with_text_for_a_number_do_not_stop_the_roll_up(db):
    stores.add_samples(db, "a", range(NOW - 5 * HOUR, NOW, 2))
    stores.add_turn(db, "a", NOW - HOUR, "job")
    db.execute("UPDATE samples SET used_bytes = 'much' WHERE id = 100")
    db.execute("UPDATE samples SET at = 'noon' WHERE id = 200")
    db.execute("UPDATE entries SET ended_at = 'noon'")
    tidy(db)
    assert count(db, "samples") < 1500


def test_a_busy_gpu_costs_a_quiet_one_nothing(db):
    stores.add_samples(db, ["quiet"], range(NOW - 5 * HOUR, NOW, 300), tenants=2)
    stores.add_samples(db, ["busy"], range(NOW - 5 * HOUR, NOW, 2), tenants=2)
    tidy(db)
    assert len(series(db, "quiet")) == 60
    assert len(series(db, "busy")) < 1500


def tally(entries):
    """How many turns of each verdict the entries stand for."""
    counts = Counter()
    for entry in entries:
        if entry["kind"] == "summary":
            found = re.findall(r"(\d+) x turn \(ready, (\w+)\)", entry["message"])
            counts.update({verdict: int(number) for number, verdict in found})
        else:
            counts[entry["verdict"]] += entry["count"]
    return counts


def test_a_flood_of_entries_becomes_a_summary_that_counts_them_and_the_rare_ones_stay(
    db, path, monkeypatch
):
    start = NOW - 1800 - 3 * HOUR
    stores.add_turn(db, "a", start + 5, "asr", "disturbed")
    for n in range(3000):
        stores.add_turn(db, "ab"[n % 2], start + 10 + n, f"job-{n}", count=2)
    keeper, sizes = retention.Retention(db), []
    monkeypatch.setattr(retention, "ROLL_UP_FROM_BYTES", 0)
    monkeypatch.setattr(retention, "SUMMARISE_FROM_BYTES", 0)
    monkeypatch.setattr(retention, "ENTRIES_BYTES", 2 * MIB)
    for now in (NOW, NOW + 2 * DAY):
        set_clock(monkeypatch, now)
        tidy(db, keeper)
        entries = queries.read(path, HistoryQuery(limit=1000))["entries"]
        assert tally(entries) == {"clean": 6000, "disturbed": 1}
        assert {"asr", "job-2999"} <= {entry["lease"] for entry in entries}
        sizes.append(len(entries))
    assert 50 > sizes[0] > 3 * sizes[1]
    (summary,) = queries.read(path, HistoryQuery(lease="job-7", gpu="b"))["entries"]
    assert (summary["kind"], summary["gpus"], summary["first_at"]) == (
        "summary",
        ["a", "b"],
        start + 9,
    )
    assert {x["kind"] for x in queries.read(path, HistoryQuery(kind="turn"))["entries"]} == {"turn"}


def peak_bytes_to_tidy(db):
    tracemalloc.start()
    try:
        tidy(db)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_roll_up_takes_a_few_bytes_for_each_entry_that_it_drops(db):
    def peak_bytes(entries, hours_ago):
        for n in range(entries):
            stores.add_turn(db, "a", NOW - 1800 - hours_ago * HOUR + n / 10, f"job-{n}")
        return peak_bytes_to_tidy(db)

    few, many = peak_bytes(3000, 4), peak_bytes(13_000, 3)
    assert count(db, "entries") < 50
    assert many - few < 10_000 * 32


def test_a_roll_up_holds_one_large_entry_at_a_time(db):
    for n in range(100):
        stores.add_turn(db, "a", NOW - 1800 - 3 * HOUR + n, f"job-{n}", message="x" * 120_000)
    assert peak_bytes_to_tidy(db) < MIB
    assert count(db, "entries") == 1


def test_the_ledgers_writes_during_a_roll_up_do_not_pile_up_in_the_log(db, path):
    for n in range(3000):
        stores.add_turn(db, "a", NOW - 1800 - 3 * HOUR + n, f"job-{n}")
    db.commit()
    most_bytes = 0
    for n, _ in enumerate(retention.Retention(db).steps()):
        with db:
            db.execute("REPLACE INTO books VALUES ('a', ?)", (str(n % 10) * 20_000,))
        most_bytes = max(most_bytes, path.with_name("ledger.db-wal").stat().st_size)
    assert count(db, "entries") < 50
    assert most_bytes < 8 * MIB


@pytest.mark.parametrize("wrong_day", [3, 20_003, 40_000])
def test_history_keeps_today_and_the_last_14_days_of_running_whatever_their_dates(
    db, monkeypatch, wrong_day
):
    counts = []
    for day in [*range(20_000, 20_003), wrong_day, *range(20_004, 20_030)]:
        set_clock(monkeypatch, day * DAY + 60)
        stores.add_samples(db, "a", [time.time()])
        stores.add_turn(db, "a", time.time(), "job")
        tidy(db)
        counts += {count(db, "samples"), count(db, "entries")}
    assert counts[:15] == list(range(1, 16))
    assert counts[-10:] == [15] * 10


def test_samples_that_were_dropped_while_the_disk_failed_become_a_gap(db):
    records = recorder.Records()
    for at in range(recorder.MAX_PENDING + 100):
        records.add_sample(("a", at, GIB, "[]"))
    records.write(db)
    assert series(db, "a")[:2] == [(0, None), (100, GIB)]
