"""How long a real daemon holds the driver's lock. A slow machine can only lower these figures."""

import time

import pytest

from gpuledger.units import GIB
from tests import fake_nvml
from tests.daemon.holders import holder
from tests.daemon.store.churn import churner
from tests.harness import until
from tests.monitoring.test_metrics import scrape_daemon

LIST_SECONDS = 0.005


@pytest.fixture
def node(make_host):
    host = make_host(*[32 * GIB] * 8)
    fake_nvml.set_faults(host.node, list_seconds=LIST_SECONDS)
    host.serve()
    return host


def list_ms_each_second(host):
    """Over 5 s or more, in which some list was read."""
    began, before = time.monotonic(), fake_nvml.usage(host.node)
    time.sleep(5)
    until(lambda: (fake_nvml.usage(host.node) - before).lists)
    return (fake_nvml.usage(host.node) - before).list_seconds / (time.monotonic() - began) * 1e3


def test_with_no_turn_churning_cards_cost_25_ms_a_second_at_most(node):
    job = churner(node, range(7), 0.02)
    assert list_ms_each_second(node) <= 25

    def listed():
        gpus = node.client.status()["gpus"]
        return [[process["pid"] for process in gpu["processes"]] for gpu in gpus]

    until(lambda: listed() == [[job.pid]] * 7 + [[]])  # no card is starved


def test_a_turn_on_a_churning_card_and_a_queued_request_cost_120_ms_a_second_at_most(node):
    engine = holder(node).ask("engine", node.gpus[:1], bytes=8 * GIB).granted().take(4 * GIB)
    holder(node).ask("waiter", node.gpus, bytes=8 * GIB)
    job = churner(node, range(7), 0.02)
    assert list_ms_each_second(node) <= 120
    assert node.lease("waiter")["state"] == "queued"
    lease = engine.call("ready")
    assert (lease["verdict"], lease["disturbances"][0]["pid"]) == ("disturbed", job.pid)


def test_the_time_in_lists_is_a_metric(make_host):
    host = make_host()
    fake_nvml.set_faults(host.node, list_seconds=0.1)
    began = time.monotonic()
    host.serve()
    host.outsider("1GiB")
    until(lambda: host.gpu()["processes"])
    booked_seconds = fake_nvml.usage(host.node).list_seconds

    def reported_seconds():
        (seconds,) = scrape_daemon(host).values("nvml_seconds_total", call="list")
        return seconds

    # The last list may still have been running.
    assert booked_seconds - 0.3 <= reported_seconds() <= time.monotonic() - began
    assert reported_seconds() >= 0.2
