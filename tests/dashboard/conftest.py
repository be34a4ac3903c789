import pytest
from playwright.sync_api import expect

from graphlathe_app.store import access
from graphlathe_app.store.database import new_id
from tests.dashboard.browser import chromium, sign_in
from tests.dashboard.samples import add_job
from tests.service.fixtures import api, database_url, embedded, open_service, postgres, service  # noqa: F401

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page on which a script error, a dialog or a blocked resource fails the test."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def store(embedded):  # noqa: F811
    opened = open_service(embedded.folder)
    yield opened
    opened.engine.dispose()


@pytest.fixture
def add(embedded, store, page):  # noqa: F811
    """Signs in to a new project, and adds jobs to it that the server's worker leaves alone."""
    name = new_id()
    project_id = access.create_project(store.engine, name)
    sign_in(page, embedded, access.create_key(store.engine, name)[1])
    return lambda *given, **more: add_job(store, project_id, *given, device="tpu", **more)
