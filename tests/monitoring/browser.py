"""Headless Chromium, which talks to nothing but the page that it is given."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.programs import program

expect.set_options(timeout=60_000)

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    path = program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_QUIET) as browser,
    ):
        yield browser


def row(page, name):
    """The tenant's row in a GPU's table."""
    return page.locator("tbody tr").filter(has=page.get_by_text(name, exact=True))
