"""The status page, in headless Chromium, against real daemons."""

import re
import signal
import time

import msgspec
import pytest
from playwright.sync_api import expect

from gpuledger.api.documents import History, Status
from gpuledger.daemon.http.redaction import redact
from gpuledger.daemon.store.records.history import EntryRecord
from gpuledger.units import GIB
from tests import fake_nvml
from tests.harness import free_port, until
from tests.monitoring import scene
from tests.monitoring.browser import row

TAG = "<img src=x>"  # the kernel keeps 15 bytes of a name


def sampled(host, used_bytes):
    """Wait until the history's last sample is this."""

    def last():
        samples = host.client.history(points=100)["memory"].get(host.gpus[0])
        return samples and samples[-1]["used_bytes"]

    until(lambda: last() == used_bytes)


def test_the_page_follows_a_contended_start_and_keeps_a_tag_as_text(page, nvml_library):
    with scene.node(nvml_library) as host:
        asked = set()
        page.on("request", lambda request: asked.add(request.url))
        page.goto(host.url)
        expect(page.locator("#state")).to_contain_text("simulated cards")
        expect(page.locator(".memory")).to_contain_text("Nothing is on this GPU")

        notebook = scene.named_outsider(host, TAG, "2GiB")
        gate = host.folder / "gate"
        scene.engine(host, "chat", 0.25, "--sim-gate", gate).says("Snapshot taken")
        scene.engine(host, "embed", 0.1)
        expect(page.locator(".turn.is-starting")).to_have_count(1)
        expect(page.locator(".queue")).to_contain_text(re.compile("embed.*waiting for chat"))

        notebook.hold("6GiB")
        gate.touch()
        expect(row(page, "embed")).to_contain_text("8.5 GiB8.0 GiB6.50 GiBclean")
        expect(row(page, "chat")).to_contain_text("16.5 GiB20.0 GiB14.50 GiBdisturbed")
        expect(page.locator("dl .available")).to_contain_text("45.5 GiB")
        expect(page.locator(".queue")).to_have_count(0)
        marks = [page.locator(f".turn.is-{verdict} .mark") for verdict in ("clean", "disturbed")]
        assert len({x.evaluate("mark => getComputedStyle(mark).fill") for x in marks}) == 2

        expect(row(page, TAG)).to_contain_text(f"pid {notebook.pid}6.0 GiB")
        expect(page.locator(".findings")).to_contain_text(f"{TAG} took 4.0 GiB")
        expect(page.locator("main img")).to_have_count(0)
        assert all(url.startswith(host.url) for url in asked)
        page.goto("about:blank")


def test_the_chart_draws_a_still_card_to_scale_up_to_now(page, make_host):
    host = make_host(80 * GIB)
    fake_nvml.set_profile(host.node, fake_nvml.IDEAL)
    host.outsider("20GiB")
    host.serve()
    page.goto(host.url)
    expect(page.locator("tbody")).to_contain_text("20.0 GiB")
    box = "area => { const b = area.getBBox(); return [b.y, b.height, b.x + b.width, b.width] }"
    until(lambda: page.locator(".area").evaluate(box)[3] > 0)
    assert page.locator(".area").evaluate(box)[:3] == pytest.approx([750, 250, 1000])

    chart = page.locator(".chart")
    chart.hover(position={"x": chart.bounding_box()["width"] - 1, "y": 100})
    expect(page.locator(".readout")).to_contain_text("20.0 GiB")


def test_an_unreadable_gpu_is_marked_and_its_figures_are_unknown(page, make_host):
    host = make_host(80 * GIB, 80 * GIB)
    host.outsider("3GiB")
    host.serve()
    scene.running(host, "chat", 8 * GIB)
    sampled(host, 3 * GIB + fake_nvml.DEFAULT.context_bytes)
    page.goto(host.url)
    expect(page.locator("#state")).to_have_text("live")
    fake_nvml.set_faults(host.node, 0, error=fake_nvml.UNKNOWN)
    expect(page.locator(".stale .notice")).to_contain_text("This GPU cannot be read")
    expect(page.locator("dl .used dd")).to_have_text(["unknown", "0.0 GiB"])
    expect(page.locator("#summary")).to_contain_text("Trouble on GPU 0")
    expect(page.locator("#summary .room")).to_have_text(["unknown", "80.0 GiB available"])
    expect(row(page, "chat")).to_contain_text("unknown8.0 GiB")
    expect(page.locator(".stale .gap")).to_have_count(1)
    fake_nvml.set_faults(host.node)
    expect(page.locator(".stale")).to_have_count(0)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_page_says_when_the_daemon_is_gone_and_recovers(page, make_host, how):
    host, address = make_host(), f"127.0.0.1:{free_port()}"
    host.serve("--listen", address)
    page.allowed = ("Failed to load resource",)
    host.outsider("3GiB")
    sampled(host, 3 * GIB + fake_nvml.DEFAULT.context_bytes)
    page.goto(host.url)
    expect(page.locator("#state")).to_have_text("live")
    host.daemon.send_signal(how)
    expect(page.locator("#notices")).to_contain_text("shows how things stood at")
    expect(page.locator("#state")).to_have_text("no answer")
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    host.daemon.destroy()
    host.serve("--listen", address)
    expect(page.locator("#state")).to_have_text("live")
    expect(page.locator("#notices")).to_be_empty()
    expect(page.locator(".gap")).to_have_count(1)


def test_it_works_behind_a_path_prefix_with_processes_left_out(page, host):
    def proxy(route):
        if not route.request.url.startswith(front):
            return route.abort()
        response = route.fetch(url=host.url + route.request.url.removeprefix(front))
        kind = History if "/v1/history" in response.url else Status
        hidden = {"json": redact(response.json(), kind)} if "/v1/" in response.url else {}
        return route.fulfill(response=response, **hidden)

    front = f"{host.url}nodes/a/"
    scene.named_outsider(host, "jupyter", "3GiB")
    sampled(host, 3 * GIB + fake_nvml.DEFAULT.context_bytes)
    page.route("**/*", proxy)
    page.goto(front)
    expect(row(page, "processes")).to_contain_text("no lease3.0 GiB")
    assert "jupyter" not in page.content()


def test_an_unwrapped_engine_is_named_and_marked_unless_the_listener_hides_processes(
    page, make_host
):
    for flags in (["--expose-processes"], []):
        host = make_host(80 * GIB)
        host.serve("--listen", "0.0.0.0:0", *flags)
        notebook = scene.named_outsider(host, TAG, "2GiB")
        scene.raced_start(host, "<b>private</b>", 0.25, notebook, "6GiB")
        page.goto(host.url.replace("0.0.0.0", "127.0.0.1"))
        expect(page.locator(".event.start.is-disturbed")).to_have_count(1)
        expect(page.locator("#summary")).to_contain_text("start_raced")
        expect(page.locator(".log")).to_contain_text("lost about 4.0 GiB of KV cache")
        page.locator(".chart").press("PageUp")
        expect(page.locator(".readout .near").first).to_be_visible()
        if flags:
            expect(page.locator("tbody th").first).to_contain_text(re.compile("private.*vllm"))
            expect(page.locator("figcaption")).to_contain_text(f"{TAG} (no lease)")
            expect(page.locator(".log")).to_contain_text(f"{TAG} took 4.0 GiB")
            expect(page.locator("main img, main b b")).to_have_count(0)
        else:
            expect(row(page, "processes")).to_have_text("processes no lease22.5 GiB")
            assert not re.search("private|src=x|pid ", page.locator("main").inner_html())


def test_it_goes_on_without_history(page, host):
    page.allowed = ("Failed to load resource",)
    page.route("**/v1/history*", lambda x: x.fulfill(status=409, json={"detail": "no store"}))
    page.goto(host.url)
    host.outsider("3GiB")
    expect(page.locator("#notices")).to_contain_text("History is unavailable (no store)")
    expect(page.locator(".area.tenant-0")).to_have_attribute("d", re.compile("M"))


def test_turns_that_were_rolled_up_are_not_said_to_be_none(page, host):
    def add_summary(route):
        history = route.fetch().json()
        at = history["now"] - 60
        summary = EntryRecord(
            "summary", at, at, at, 1, None, (), "rolled up to save space: 9 x turn"
        )
        route.fulfill(json=history | {"entries": [msgspec.to_builtins(summary)]})

    page.route("**/v1/history*", add_summary)
    host.outsider("3GiB")
    page.goto(host.url)
    expect(page.locator(".gpu .log")).to_contain_text("Not known.")
    expect(page.locator("#elsewhere")).to_contain_text("9 x turn")
    expect(page.locator("#notices")).to_contain_text("rolled up to save space")


def test_a_range_is_counted_by_the_daemons_clock_not_the_browsers(page, host):
    def recent(request):
        since = re.search(r"since=(\d+)", request.url)
        return bool(since) and abs(time.time() - 300 - int(since[1])) < 120

    page.clock.set_system_time(time.time() + 86400)
    page.goto(host.url)
    with page.expect_request(recent):
        page.get_by_role("link", name="5m").click()
    expect(page.locator("[aria-current=true]")).to_have_text("5m")


def test_long_names_and_many_leases_fit_a_phone_in_the_dark(page, host):
    for number in range(13):
        scene.running(host, f"{number}".ljust(128, "x"), GIB, labels={"pod": TAG})
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(host.url)
    expect(page.locator("tbody tr")).to_have_count(12)
    page.get_by_role("button", name="Show all 13").click()
    expect(page.locator("tbody tr")).to_have_count(13)
    page.locator(".chart").focus()
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 16, 22)")
    edges = "all => all.map(element => element.getBoundingClientRect().right)"
    assert max(page.locator("body *:not(svg *)").evaluate_all(edges)) <= 360
    expect(page.locator("figcaption")).to_contain_text("others")


def test_the_socket_serves_the_page_under_a_strict_policy_and_no_other_file(host):
    status, headers, body = host.request("GET", "/")
    assert (status, headers.get_content_type()) == (200, "text/html")
    assert b"<title>gpuledger</title>" in body
    policy = headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    for path in ("/page/__init__.py", "/page/../sites.py", "/page/"):
        assert host.request("GET", path)[0] == 404
