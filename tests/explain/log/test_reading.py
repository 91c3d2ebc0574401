"""The answer does not depend on how a log was collected, saved or wrapped, nor on its size."""

import functools
import itertools
import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpuledger.explain import Transcript
from gpuledger.explain.log import reading
from gpuledger.explain.log.reading import BLOCK_BYTES, CutShort, NotText
from tests.explain import logs, other_logs
from tests.explain.logs import COLOURS, ENCODINGS, FAILURES, PREFIXES, gist, read

NOISE = 'INFO:     10.0.0.7:51514 - "POST /v1/completions HTTP/1.1" 200 OK\n'
LOGS = [log for log, _, _ in (FAILURES | other_logs.FAILURES).values()]
LOGS += [logs.HEALTHY, logs.GAVE_UP]
FORMS = COLOURS | PREFIXES | ENCODINGS
expected = functools.cache(gist)
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@pytest.mark.parametrize("form", FORMS)
def test_colour_prefixes_and_encodings_change_nothing(form):
    # With no line ends, Compose's prefixes cannot be told from text.
    for log in (log for log in LOGS if form != "no newlines" or "-1  | " not in log):
        assert gist(FORMS[form](log)) == expected(log), log


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_log_that_opens_with_figures_is_read_in_the_right_byte_order(encoding):
    table = "2025-04-17 21:05:30.123 | 0.0 | 0.0 |\n" * 40
    assert gist((table + logs.TOO_BIG).encode(encoding)) == gist(logs.TOO_BIG)


@pytest.mark.parametrize("wrap", [logs.cut_at, logs.filled_to])
@pytest.mark.parametrize("width", [41, 60, 72, 80, 132])
def test_a_terminal_may_wrap_anywhere(wrap, width):
    for log in LOGS:
        assert gist(wrap(width)(log)) == expected(log), log
        mailed = PREFIXES["quote"](wrap(width)(PREFIXES["journald"](log)))
        assert gist(mailed) == expected(log), log


@seeded
@given(
    st.sampled_from(LOGS),
    st.sampled_from(list(COLOURS)),
    st.lists(st.sampled_from(list(PREFIXES)), unique=True, max_size=4),
    st.sampled_from([logs.cut_at, logs.filled_to]),
    st.integers(60, 200),
    st.sampled_from([name for name in ENCODINGS if name != "no newlines"]),
)
@example(FAILURES["race"][0], "#033", ["ray", "docker json"], logs.cut_at, 66, "crlf")
def test_forms_stack(log, colour, prefixes, wrap, width, encoding):
    changed = COLOURS[colour](log)
    for prefix in prefixes:
        changed = PREFIXES[prefix](changed)
    assert gist(ENCODINGS[encoding](wrap(width)(changed))) == expected(log)


@pytest.mark.parametrize("newline", ["\n", " "])
def test_a_failure_is_found_wherever_it_lies_among_skipped_blocks(newline, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block_bytes := 8192)
    log, _, _ = FAILURES["profiling"]
    noise = NOISE * (4 * block_bytes // len(NOISE))
    for before in range(0, len(log), 29):
        padded = noise[: 4 * block_bytes - before - 99].ljust(4 * block_bytes - before - 1) + "\n"
        assert gist((padded + log + noise).replace("\n", newline)) == expected(log)


def test_memory_does_not_grow_with_the_log():
    transcript, peaks = Transcript(), []
    tracemalloc.start()
    for n in range(600):
        transcript.feed(logs.service(f"s-{n}", logs.TOO_BIG) + "x" * 20_000)
        if n + 1 in (150, 600):
            peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_an_archive_is_refused_with_the_command_that_unpacks_it():
    with pytest.raises(NotText, match="xzcat"):
        read(b"\xfd7zXZ\0" + bytes(20))


@pytest.mark.parametrize(
    "data",
    [random.Random(1).randbytes(5000), Path("/bin/sh").read_bytes(), bytes(3 * BLOCK_BYTES)],
    ids=["random", "program", "zeros"],
)
def test_what_is_not_a_log_shows_no_start_and_no_failure(data):
    report = json.loads(read(data).report().as_json())
    assert (report["failures"], report["starts"]) == ([], [])


@pytest.mark.parametrize("opening", [b"BM25 index ready\n", b"MZ\n", b"\2\0\0\0\0\0\0\1\n" * 300])
def test_a_log_that_opens_like_a_binary_file_is_read(opening):
    assert gist(opening + logs.TOO_BIG.encode()) == gist(logs.TOO_BIG)


def check(transcript, lease=None):
    report = transcript.report()
    document = json.loads(report.as_json(), parse_constant=pytest.fail)  # no NaN or Infinity
    for line in report.lines(79) + transcript.summary(lease):
        assert line.isprintable()
        assert len(line) < 80
    assert all(failure["advice"] and failure["cause"] for failure in document["failures"])


@seeded
@given(st.sampled_from([b"", b"\x1f\x8b\x08", b"\xff\xfe", b"\xff\xfe\0\0"]), st.binary())
def test_any_bytes_get_an_answer_or_a_refusal(magic, data):
    try:
        transcript = read(magic + data)
    except (NotText, CutShort) as refusal:
        complaint = str(refusal)
    else:
        return check(transcript)
    assert complaint.isprintable()
    return None


LINES = sorted(set(itertools.chain.from_iterable(log.splitlines() for log in LOGS)))
FIGURES = [
    "0",
    "0.00",
    "1",
    "-1",
    "99",
    "9" * 15,
    "9" * 5000,
    "1e9",
    "nan",
    "",
    "\u0663",
    "\x1b]0;",
]


@settings(seeded, max_examples=600)
@given(
    st.lists(st.sampled_from(LINES) | st.text(), max_size=12)
    | st.sampled_from(LOGS).map(str.splitlines),
    st.integers().map(random.Random),
    st.sampled_from([None, "clean", "disturbed", "corrected", "unknown"]),
)
def test_shuffled_lines_with_absurd_figures_get_a_plain_answer(lines, chance, verdict):
    def spoil(figure):
        return chance.choice(FIGURES) if chance.random() < 0.2 else figure[0]

    transcript = Transcript()
    for line in lines:
        transcript.feed(re.sub(r"\d[\d.]*", spoil, line))
    mover = logs.mover(chance.choice([-(2**31), 0, 2**31]), name=None, pid=None)
    lease = {"verdict": verdict, "disturbances": [mover], "claimed_bytes": {"g": 2**33}}
    check(transcript, lease | {"rooms": {}})


def test_a_card_of_negative_size_is_no_crash():
    check(read("CUDA out of memory. GPU 0 has a total capacity of -1 GiB of which 1 GiB is free."))
