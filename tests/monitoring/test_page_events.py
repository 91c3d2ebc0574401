"""The status page says what happened, and anyone can read it: in headless Chromium."""

import contextlib
import re
import sqlite3
import time

import pytest
from playwright.sync_api import expect

from gpuledger.daemon.store.history.recorder import insert_entry
from gpuledger.daemon.store.records.history import EntryRecord
from gpuledger.units import GIB
from tests.harness import until
from tests.monitoring import scene
from tests.monitoring.browser import row

MODEL = "Qwen/Qwen2.5-72B-Instruct-GPTQ-Int4"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}

# For each piece of text: its words, and its WCAG contrast with what is painted behind it.
CONTRASTS = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) =>
      x <= 10 ? x / 255 / 12.92 : ((x / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (x) => x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : [];
  const hasText = (x) => [...x.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return [...document.querySelectorAll("body :not(title, noscript)")].filter(hasText).map((x) => {
    const mark = x.closest(".event")?.querySelector(".mark");
    const back = [...behind(x), ...(mark ? [getComputedStyle(mark).fill] : [])];
    const ink = getComputedStyle(x)[x.matches("text") ? "fill" : "color"];
    const ratio = luminance([...back, ink]) / luminance(back);
    return [x.textContent, Math.max(ratio, 1 / ratio)];
  });
}"""


@pytest.fixture(scope="module")
def busy(nvml_library):
    """Eight GPUs. The first is in order, and on the last each kind of event has happened."""
    with scene.node(nvml_library, gpus=8) as host:
        scene.engine(host, "small", 0.01, gpu=7).wait()
        scene.engine(host, "huge", 0.5, gpu=7)
        host.lease("huge", state="running")
        scene.engine(host, "late", 0.9, gpu=7).wait()
        notebook = scene.named_outsider(host, "jupyter", "512MiB", gpu=7)
        raced = scene.raced_start(host, "embed", 0.2, notebook, "900MiB", gpu=7)
        scene.finding(host, "start_raced")
        raced.destroy()
        until(lambda: all(x["code"] != "start_raced" for x in host.client.status()["findings"]))
        for _ in range(2):
            scene.engine(host, MODEL, 0.25)
        until(lambda: sum(x["state"] == "running" for x in host.client.status()["leases"]) == 3)
        yield host


def last_gpu(page, host):
    page.goto(host.url)
    return page.locator(".gpu").nth(7)


def test_trouble_on_the_last_of_eight_gpus_is_on_the_first_screen_of_a_phone(new_page, busy):
    page = new_page(**PHONE)
    panel, rows = last_gpu(page, busy), page.locator("#summary button")
    expect(page.locator("#summary h2")).to_have_text("Trouble on GPU 7")
    expect(page).to_have_title(re.compile("^Trouble on GPU 7"))
    expect(page.locator(".top .is-clean")).to_have_count(0)
    expect(rows.first).to_contain_text("39.0 GiB available")
    expect(rows.first.locator(".trouble")).to_be_empty()
    expect(rows.last).to_contain_text(re.compile("engine_failed.*1 refusal"))
    expect(rows.last).to_be_in_viewport(ratio=1)
    expect(panel).not_to_be_in_viewport()
    rows.last.press("Enter")
    expect(panel).to_be_focused()
    expect(panel.locator(".findings")).to_be_in_viewport()


def test_every_kind_of_event_is_marked_and_can_be_read(page, busy):
    panel = last_gpu(page, busy)
    panel.get_by_role("button", name="older").click()
    for mark, words in {
        ".turn.is-clean": "turn ?huge ?clean.*KV cache",
        ".start.is-disturbed": "start ?embed ?disturbed.*jupyter took",
        ".refusal": "refusal ?late ?refused.*72.0 GiB",
        ".exit.is-failed": "exit ?small ?failed.*status 1",
        ".finding.is-warning.open": "engine_failed ?warning ?open",
        ".finding.is-warning.cleared": "start_raced ?warning ?cleared.*At the time: embed",
    }.items():
        expect(panel.locator(f".event{mark} .mark")).to_be_visible()
        expect(panel.locator(".log li").filter(has_text=re.compile(words))).to_have_count(1)
    panel.get_by_role("button", name="refusals 1").click()
    expect(panel.locator(".log li")).to_have_text([re.compile("late")])


def test_a_start_that_failed_undisturbed_is_not_green(page, busy):
    [entry] = busy.client.history(lease="small", kind="turn")["entries"]
    assert (entry["outcome"], entry["verdict"]) == ("failed", "clean")
    panel = last_gpu(page, busy)
    marks = [panel.locator(f".event{x} .mark") for x in (".turn.is-failed", ".exit", ".is-clean")]
    turn, red, green = (x.evaluate("mark => getComputedStyle(mark).fill") for x in marks)
    assert turn == red != green
    panel.get_by_role("button", name="turns 2").click()
    expect(panel.locator(".log .chip")).to_have_text(["clean", "failed"])


def test_the_keyboard_reaches_the_chart_and_visits_every_event(page, busy):
    panel = last_gpu(page, busy)
    page.locator("#summary button").last.press("Enter")
    page.keyboard.press("Tab")
    chart = panel.get_by_role("slider")
    expect(chart).to_be_focused()
    expect(chart).to_have_attribute("aria-valuetext", re.compile(r"huge 40\.5 GiB"))
    with page.expect_response("**/v1/status"), page.expect_response("**/v1/history*"):
        pass  # the focus must outlast a redraw
    read = ""
    for _ in range(panel.locator(".event").count()):
        page.keyboard.press("PageUp")
        read += panel.locator(".readout").text_content()
    for words in ("turnsmall", "exitsmall", "turnhuge", "refusallate", "startembed", "start_raced"):
        assert words in read
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    assert int(chart.get_attribute("aria-valuenow")) <= 2
    page.keyboard.press("Escape")
    expect(page.locator(".readout")).to_have_count(0)


def test_a_tap_leaves_the_figures_until_the_next_tap_elsewhere(new_page, busy):
    page = new_page(**PHONE)
    panel = last_gpu(page, busy)
    chart = panel.locator(".chart")
    chart.tap(position={"x": chart.bounding_box()["width"] - 2, "y": 150})
    with page.expect_response("**/v1/status"):
        pass
    expect(panel.locator(".readout")).to_contain_text("huge40.5 GiB")
    panel.locator("h2").tap()
    expect(page.locator(".readout")).to_have_count(0)


def test_a_phone_shows_whole_names_the_kv_cache_and_which_twin_is_which(new_page, busy):
    page = new_page(**PHONE)
    page.goto(busy.url)
    rows = row(page, MODEL)
    expect(rows).to_have_count(2)
    ids = [x["id"] for x in busy.client.status()["leases"] if x["name"] == MODEL]
    for lease_id in ids:
        expect(rows.filter(has_text=lease_id)).to_have_count(1)
    expect(row(page, "huge")).not_to_contain_text("id ")
    expect(rows.first.get_by_text("18.50 GiB")).to_be_visible()
    assert rows.first.locator(".name").bounding_box()["height"] < 25  # one line


@pytest.mark.parametrize(("place", "zone"), [("UTC", "UTC"), ("Asia/Kolkata", r"GMT\+5:30")])
def test_times_have_their_zone(new_page, busy, place, zone):
    panel = last_gpu(new_page(timezone_id=place, locale="en-US"), busy)
    expect(panel.locator(".log time").first).to_have_text(re.compile(rf"\d\d:\d\d:\d\d {zone}$"))
    expect(panel.locator(".chart")).to_contain_text(re.compile(zone))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_4_5(new_page, busy, scheme):
    page = new_page(color_scheme=scheme)
    panel = last_gpu(page, busy)
    panel.get_by_role("button", name="older").click()
    panel.locator(".chart").press("PageUp")

    def faint():
        return {words for words, ratio in page.evaluate(CONTRASTS) if ratio < 4.5}

    assert faint() == set()
    page.locator("h1").evaluate("title => { title.style.color = '#777' }")
    assert faint() == {"gpuledger"}


def test_an_empty_page_says_what_it_is_and_what_to_do(page, host):
    page.goto(host.url)
    expect(page.locator("#summary h2")).to_have_text("No trouble now")
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#welcome")).to_contain_text(re.compile("ledger.*gpuledger run --", re.S))
    scene.running(host, "chat", GIB)
    expect(page.locator("#welcome")).to_be_hidden()
    expect(page.locator(".chart")).to_be_visible()
    expect(page.locator(".gap")).to_have_count(0)


def test_a_finding_whose_cause_has_gone_is_in_the_past_tense(page, make_host):
    host = make_host(80 * GIB)
    host.serve()
    scene.engine(host, "chat", 0.5)
    host.lease("chat", state="running")
    notebook = host.outsider("39.3GiB")
    page.goto(host.url)
    finding = page.locator(".findings li").filter(has_text="low_headroom")
    expect(finding).to_contain_text("warning")
    expect(finding).not_to_contain_text("At the time")
    expect(page.locator("#summary h2")).to_have_text("Trouble on GPU 0")
    notebook.destroy()
    expect(finding).to_contain_text("clearingAt the time:")
    expect(page.locator(".log li").filter(has_text="low_headroom")).to_contain_text("clearing")
    expect(page.locator("#summary h2")).to_have_text("No trouble now")


def store(host, entries):
    until(lambda: host.client.history(points=1)["memory"])  # the daemon has made its store
    with contextlib.closing(sqlite3.connect(host.state_dir / "ledger.db", timeout=30)) as db, db:
        for entry in entries:
            insert_entry(db, entry, f"{entry.lease}", "", None)


def refusal(host, name, at):
    return EntryRecord("refusal", at, at, at, 1, name, (host.gpus[0],), "no room", "no_room")


def finding(host, severity, began, ended):
    gpus = (host.gpus[0],)
    return EntryRecord("finding", began, ended, began, 1, "x", gpus, "", "over_claim", severity)


def test_more_events_than_a_reply_holds_are_each_listed_once(page, host):
    began = time.time() - 3000
    # Seven share each instant, and one finding spans all the pages.
    refusals = [refusal(host, f"job{n}", began + n // 7) for n in range(2100)]
    store(host, [*refusals, finding(host, "info", began - 1, began + 2900)])
    assert host.client.history(limit=1000)["truncated"]
    page.goto(host.url)
    expect(page.locator(".filters")).to_contain_text("all 2,101")
    store(host, [refusal(host, "newest", time.time())])
    expect(page.locator(".filters")).to_contain_text("all 2,102")
    for _ in range(11):
        page.locator(".log .more").click()
    names = page.locator(".log .name").all_text_contents()
    assert sorted(names) == sorted([*(x.lease for x in refusals), "over_claim", "newest"])
    expect(page.locator("#notices")).to_be_empty()
    page.get_by_role("link", name="5m").click()
    expect(page.locator(".log .name")).to_have_text(["newest", "over_claim"])


def test_events_that_paging_cannot_reach_are_said_to_be_missing(page, host):
    at = time.time() - 3000
    store(host, [refusal(host, f"job{n}", at) for n in range(1001)])
    page.goto(host.url)
    expect(page.locator("#notices")).to_contain_text("Only the newest 1,000 events are shown")


def test_a_finding_that_grew_worse_is_not_said_to_have_cleared(page, host):
    at = time.time() - 100
    store(host, [finding(host, "info", at, at + 10), finding(host, "warning", at + 10, at + 30)])
    page.goto(host.url)
    expect(page.locator(".log .chip")).to_have_text(["warning", "cleared", "info", "worsened"])


def test_a_reservation_a_sleeping_lease_and_a_waiter_for_any_gpu_say_what_they_are(page, make_host):
    host = make_host(80 * GIB, 80 * GIB)
    host.serve()
    lease = scene.running(host, "chat", 30 * GIB, gpu=1)
    host.client.turn(lease["id"], bytes=8 * GIB)
    host.lease("chat", state="starting")
    host.client.ready(lease["id"])
    host.client.reserve("spare", host.gpus[:1], bytes=20 * GIB, selectors=["user:1"], seconds=3600)
    host.client.create(
        "coder", host.gpus, bytes=76 * GIB, wait_seconds=600, gpu_count=1, priority=5
    )
    page.goto(host.url)
    expect(row(page, "chat")).to_contain_text("asleep · wakes to 30.0 GiB")
    expect(row(page, "spare")).to_contain_text(re.compile(r"for user:1 · \d+ min left0.0 GiB20.0"))
    expect(page.locator("dl .reserved")).to_have_text(["reserved20.0 GiB"])
    expect(page.locator("figcaption").first).to_contain_text("spare (reservation)")
    expect(page.locator("#summary .bar").first.locator(".unused")).to_have_attribute(
        "width", "25.000%"
    )
    expect(page.locator(".queue")).to_contain_text(["any 1 of 2 GPUs · priority 5"] * 2)
    expect(page.locator("#summary header")).to_contain_text("1 lease · 1 waiting")
    expect(row(page, "coder")).to_have_count(0)
