"""What the server renders. `test_browser` covers what scripts do."""

import re
from html import unescape

import pytest
from fastapi.testclient import TestClient

from tests.dashboard.samples import add_job, make_report
from tests.service.fixtures import new_caller

OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}


def text(response):
    return " ".join(unescape(re.sub("<[^>]*>", " ", response.text)).split())


def add(api, *arguments, **more):
    return add_job(api.app.state.service, api.project_id, *arguments, **more)


def test_pages_show_nothing_without_a_key_or_to_another_project(api):
    job = add(api, make_report(), "secret-model")
    waiting = add(api, model="secret-model")
    stranger, neighbour = TestClient(api.app), new_caller(api.app, "other")
    paths = ["/", "/activity", "/jobs", "/models", f"/jobs/{job}", f"/jobs/{waiting}"]
    for path in [*paths, f"/compare?first={job}&second={job}"]:
        assert "secret-model" in api.get(path).text
        assert "secret-model" not in neighbour.get(path).text + stranger.get(path).text
        assert "Sign in" in stranger.get(path).text
        assert "default-src 'none'" in api.get(path).headers["content-security-policy"]
    assert neighbour.get(f"/jobs/{job}").status_code == 404


def test_another_site_can_neither_sign_in_nor_act_nor_sign_out(api):
    browser, elsewhere = TestClient(api.app), {"Sec-Fetch-Site": "cross-site"}
    assert browser.post("/login", json={"key": api.key}, headers=elsewhere).status_code == 403
    assert browser.post("/login", json={"key": api.key}, headers=OWN_PAGE).status_code == 204
    for path in (f"/v1/jobs/{add(api)}/cancel", "/logout"):
        assert browser.post(path, headers=elsewhere).status_code == 403
    assert "Overview" in text(browser.get("/"))
    browser.post("/logout", headers=OWN_PAGE)
    assert browser.get("/jobs").status_code == 401


def test_a_regression_is_flagged_and_hardware_is_charted_apart(api):
    add(api, make_report(4))
    add(api, make_report(1, hardware="CPU B"))
    job = add(api, make_report(5, transposes=3))
    assert "+1 transpose +25% latency" in text(api.get(f"/jobs/{job}"))
    assert api.get("/history?model=net").text.count("<figcaption>Latency") == 2


def test_the_list_pages_through_every_job(api):
    ids, seen, path = {add(api, tags=["a&b"]) for _ in range(53)}, [], "/jobs?tag=a%26b&model="
    while path:
        page = api.get(path).text
        seen += re.findall(r'href="/jobs/(\w+)"', page)
        path = unescape("".join(re.findall(r'rel="next" href="([^"]+)"', page)))
    assert sorted(seen) == sorted(ids)


def test_empty_and_error_states(api):
    for path in ("/", "/jobs", "/models"):
        assert "No jobs yet" in text(api.get(path))
    assert "No worker is live" in text(api.get("/"))
    failed = add(api, status="failed", error_code="unsupported", error_message="No compiler.")
    assert "No compiler." in text(api.get(f"/jobs/{failed}"))
    assert "nothing timed yet" in text(api.get("/"))
    assert "No jobs match" in text(api.get("/jobs?model=absent&days=7"))
    assert "target: Input should be" in text(api.get("/?target=tpu"))
    assert "The job failed" in text(api.get(f"/compare?first={failed}&second={failed}"))


@pytest.mark.parametrize("read_only", [False, True])
def test_a_read_only_key_is_offered_no_changes(api, read_only):
    page = text(new_caller(api.app, "default", read_only).get(f"/jobs/{add(api, make_report())}"))
    assert ("Run again" in page, "New job" in page) == (not read_only, not read_only)
