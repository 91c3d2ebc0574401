"""Remakes docs/images/status-page.png from a run on simulated cards.

    python -m tests.monitoring.screenshot [FOLDER]

With a folder, it writes the page there instead: light and dark, wide and on a phone.
"""

import sys
import tempfile
import time
from pathlib import Path

from tests import fake_nvml
from tests.monitoring import scene
from tests.monitoring.browser import chromium

IMAGE = Path(__file__).parents[2] / "docs" / "images" / "status-page.png"
WIDE, PHONE = {"width": 1280, "height": 600}, {"width": 390, "height": 800}


def loading(weights, seconds):
    return "--sim-weights", weights, "--sim-load-seconds", seconds


def play(host):
    """Two engines take turns, one with no lease is raced, one crashes, and one finds no room."""
    notebook = scene.named_outsider(host, "jupyter", "3GiB")
    scene.engine(host, "chat", 0.4, *loading("16GiB", 8))
    host.lease("chat", state="starting")
    asr = scene.engine(host, "asr", 0.15, *loading("4GiB", 5))
    host.lease("asr", state="running")
    time.sleep(4)  # these pauses only give the chart some width
    scene.raced_start(host, "embed", 0.2, notebook, "8GiB", *loading("5GiB", 7))
    scene.finding(host, "start_raced")
    time.sleep(3)
    scene.engine(host, "coder", 0.5).wait()
    time.sleep(3)
    scene.crash(asr)
    scene.engine(host, "coder", 0.5, wait="1h")
    host.lease("coder", reason_code="waiting_for_room")
    time.sleep(10)


def shoot(browser, url, path, scheme, viewport):
    page = browser.new_page(viewport=viewport, color_scheme=scheme, device_scale_factor=1.25)
    page.goto(url)
    page.wait_for_selector(".event")
    page.screenshot(path=path, full_page=True)
    page.close()


def main(folder=None):
    with (
        tempfile.TemporaryDirectory() as library,
        scene.node(fake_nvml.build(library)) as host,
        chromium() as browser,
    ):
        play(host)
        if folder is None:
            shoot(browser, host.url, IMAGE, "light", WIDE)
            return
        for scheme in ("light", "dark"):
            for name, viewport in (("wide", WIDE), ("phone", PHONE)):
                shoot(browser, host.url, Path(folder, f"{scheme}-{name}.png"), scheme, viewport)


if __name__ == "__main__":
    main(*sys.argv[1:])
