"""The status page states only what is so, and as the terminal does: in headless Chromium."""

import re

from playwright.sync_api import expect

from gpuledger.units import GIB, format_size
from tests.harness import until
from tests.monitoring import scene
from tests.monitoring.browser import row


def test_a_kv_cache_is_shown_only_where_and_while_it_is_held(page, make_host):
    host = make_host(80 * GIB, 80 * GIB)
    host.serve()
    lease = scene.running(host, "chat", 30 * GIB, kv_cache_bytes=20 * GIB)
    host.outsider("1GiB", "--gpu", 1)
    page.goto(host.url)
    own, other = (row(page, "chat").nth(n) for n in (0, 1))
    expect(own).to_contain_text("20.00 GiB")
    expect(other).to_contain_text("outside its claim")
    expect(other.locator("td")).to_have_text(["1.0 GiB", "0.0 GiB", "", ""])
    host.client.turn(lease["id"], bytes=GIB)
    host.lease("chat", state="starting")
    host.client.ready(lease["id"])
    expect(own).to_contain_text("asleep")
    expect(own).not_to_contain_text("20.00 GiB")
    turns = page.locator(".log li").filter(has=page.get_by_text("turn", exact=True))
    expect(turns).to_have_text([re.compile(r"turn 2 .*claim 1.0 GiB$"), re.compile("20.00 GiB$")])


def test_a_name_cannot_reverse_the_words_after_it(page, host):
    scene.named_outsider(host, "a\u202eb\x1b[0m", "1GiB")
    page.goto(host.url)
    expect(page.locator("figcaption")).to_contain_text(r"a\u202eb\x1b[0m (no lease)")


def test_a_size_is_rounded_as_in_the_daemons_sentences(page, host):
    scene.named_outsider(host, "job", "2.25GiB")
    page.goto(host.url)
    expect(row(page, "job").locator("td").first).to_have_text(format_size(9 * GIB // 4))


def test_a_new_daemons_chart_does_not_draw_the_card_as_empty_before_it(page, make_host):
    host = make_host(80 * GIB)
    host.outsider("8GiB")
    host.serve()
    until(lambda: host.client.history(points=1)["memory"].get(host.gpus[0]))
    page.goto(host.url)
    expect(page.locator(".area").first).to_be_visible()
    assert page.locator(".area").first.get_attribute("d").startswith("M0.0 ")


def test_the_headings_of_the_tenants_stand_apart(new_page, host):
    scene.running(host, "chat", 24 * GIB, kv_cache_bytes=22 * GIB)
    gaps = """cells => cells.map((cell) => {
      const range = new Range();
      range.selectNodeContents(cell);
      return range.getBoundingClientRect();
    }).map((box, i, all) => i ? box.left - all[i - 1].right : Infinity)"""
    for width in 360, 1100:
        page = new_page(viewport={"width": width, "height": 700})
        page.goto(host.url)
        expect(row(page, "chat")).to_be_visible()
        assert min(page.locator("thead th:not(:first-child)").evaluate_all(gaps)) >= 8
