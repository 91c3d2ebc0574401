import contextlib

import pytest

from tests.monitoring.browser import chromium

LOUD = ("error", "warning")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def new_page(browser, make_host):
    """Opens pages that fail their test if they log an error that is not in `page.allowed`.

    It asks for `make_host` so that the pages close before their daemons do.
    """
    errors = []
    with contextlib.ExitStack() as stack:

        def new(**options):
            page = stack.enter_context(browser.new_page(**options))
            page.allowed = ()
            page.on("pageerror", lambda error: errors.append((page, str(error))))
            page.on("console", lambda x: x.type in LOUD and errors.append((page, x.text)))
            stack.callback(page.unroute_all, behavior="ignoreErrors")
            return page

        yield new
    assert [error for page, error in errors if not error.startswith(page.allowed)] == []


@pytest.fixture
def page(new_page):
    return new_page()
