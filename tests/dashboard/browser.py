"""The system's Chromium, driven by Playwright and kept off the network."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import require_program

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    program = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


def sign_in(page, server, key=None):
    """Through the link that `graphlathe serve` prints."""
    page.goto(f"{server.url}/login#key={key or server.key}")
    page.get_by_role("heading", name="Overview").wait_for()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)
