"""What the server renders. `test_browser` covers what scripts do."""

import re
from datetime import UTC, datetime
from html import unescape
from http.cookiejar import CookieJar

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select, update

from graphlathe.display.html import report_page
from graphlathe_app.main import create_app
from graphlathe_app.store import access
from graphlathe_app.store.tables import jobs, metadata, sessions
from tests.dashboard.samples import add_job, make_report
from tests.service.fixtures import new_caller, open_service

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


def signed_in(app, key):
    browser = TestClient(app, headers=OWN_PAGE)
    assert browser.post("/login", json={"key": key}).status_code == 204
    return browser


def test_a_copied_cookie_ends_with_its_session_and_none_can_be_made_from_the_database(api, service):
    def status(cookies):
        return TestClient(api.app, cookies=cookies).get("/v1/jobs").status_code

    browser, other = signed_in(api.app, api.key), signed_in(api.app, api.key)
    copy = dict(browser.cookies)
    [(name, token)] = copy.items()
    with service.engine.connect() as connection:
        rows = [
            row for table in metadata.sorted_tables for row in connection.execute(select(table))
        ]
    stored = {value for row in rows for value in row if isinstance(value, str)}
    assert token not in stored
    assert {status({name: value}) for value in stored} == {401}
    assert status(copy) == 200
    browser.post("/logout")
    assert (status(copy), status(dict(other.cookies))) == (401, 200)
    with service.engine.begin() as connection:
        connection.execute(update(sessions).values(expires_at=datetime.now(UTC)))
    assert status(dict(other.cookies)) == 401

    browser = signed_in(api.app, api.key)
    access.revoke_key(service.engine, api.key_id)
    assert status(dict(browser.cookies)) == 401


def test_two_services_on_one_host_keep_their_own_sessions(tmp_path):
    jar, browsers = CookieJar(), []
    for port in (8000, 8001):
        caller = new_caller(create_app(open_service(tmp_path / str(port))), "default")
        browser = TestClient(caller.app, f"http://testserver:{port}", headers=OWN_PAGE, cookies=jar)
        browser.post("/login", json={"key": caller.key})
        browsers.append(browser)
    assert [browser.get("/jobs").status_code for browser in browsers] == [200, 200]
    browsers[1].post("/logout")
    assert [browser.get("/jobs").status_code for browser in browsers] == [200, 401]


def test_a_regression_is_flagged_and_unlike_results_are_charted_apart(api):
    first = add(api, make_report(4))
    add(api, make_report(1, hardware="CPU B"))
    larger = add(api, make_report(16, sizes="16x8x4x4"))
    job = add(api, make_report(5, transposes=3, options={"target": "cpu", "threads": 2}))
    assert "+1 transpose +25% latency" in text(api.get(f"/jobs/{job}"))
    assert "previous result" not in text(api.get(f"/jobs/{larger}"))
    history = api.get("/history?model=net")
    assert history.text.count("<figcaption>Latency") == 3
    assert " now " not in text(history)
    compared = text(api.get(f"/compare?first={first}&second={larger}"))
    assert "not alike: they differ in sizes" in compared
    assert "+300%" not in compared


def test_under_a_tag_the_previous_result_has_that_tag(api):
    add(api, make_report(4), tags=["nightly"])
    add(api, make_report(5), tags=["branch"])
    job = add(api, make_report(5), tags=["nightly"])
    listed = api.get("/jobs?tag=nightly")
    assert f'href="/jobs/{job}?tag=nightly"' in listed.text
    for page in (listed, api.get("/?tag=nightly"), api.get(f"/jobs/{job}?tag=nightly")):
        assert "+25% latency" in text(page)
        assert "same latency" not in text(page)
    assert "same latency" in text(api.get(f"/jobs/{job}"))


def test_pages_say_how_each_result_was_made(api):
    report = make_report(options={"precision": "bf16", "disable": ["layout"]}, sizes="7x8x4x4")
    ran = add(api, report, tags=["weekly"])
    cached = add(api, report, tags=["weekly"], cached_from=ran)
    add(api)
    for path in (
        "/",
        "/jobs",
        "/history?model=net",
        f"/jobs/{cached}",
        f"/compare?first={ran}&second={cached}",
    ):
        assert {"weekly", "7x8x4x4", "bf16", "cached"} <= set(text(api.get(path)).split()), path
    assert "disable=layout" in text(api.get(f"/jobs/{ran}"))
    assert "Jobs 3 1 queued, 2 succeeded" in text(api.get("/"))
    summary, seconds = (
        api.get("/v1/metrics/summary").json(),
        api.get(f"/v1/jobs/{ran}").json()["run_seconds"],
    )
    assert (summary["cached"], summary["run_seconds"]["mean"]) == (1, seconds)


def test_a_timing_that_could_not_tell_is_not_called_no_gain(api):
    report = make_report()
    report.timing.verdict = "unclear"
    job = add(api, make_report())
    with api.app.state.service.engine.begin() as connection:
        connection.execute(update(jobs).filter_by(id=job).values(verdict="unclear"))
    for page in (api.get("/jobs").text, report_page(report, "net")):
        assert "unclear" in page
        assert "no gain" not in page.lower()


def test_a_pass_that_changes_nodes_by_no_rule_counts(api):
    quiet = {"name": "quiet", "nodes_before": 104, "nodes_after": 60}
    job = add(api, make_report(passes=[quiet]))
    assert api.get("/v1/metrics/passes").json()["items"][0]["jobs_changed"] == 1
    page = text(api.get(f"/jobs/{job}"))
    assert "(unpacking the upload) 0 100 → 104" in page
    assert "Nothing matched" not in page


def test_every_active_filter_is_shown_and_hardware_is_a_choice(api):
    for hardware in ("CPU B", "CPU A", "CPU B"):
        add(api, make_report(hardware=hardware))
    add_job(
        api.app.state.service, new_caller(api.app, "other").project_id, make_report(hardware="X")
    )
    page = text(api.get("/models?threads=2&status=succeeded&since=2020-01-01&model=net"))
    assert (
        "Any hardware CPU A CPU B model: net threads: 2 status: succeeded since: 2020-01-01" in page
    )
    assert "Any hardware CPU A CPU B Gone" in text(api.get("/jobs?hardware=Gone"))


def test_a_browser_gets_a_page_where_a_program_gets_json(api):
    html = {"Accept": "text/html"}
    for path, headers in (
        ("/nowhere", html),
        ("/v1/jobs/x/result", {"Sec-Fetch-Dest": "document"}),
    ):
        response = api.get(path, headers=headers)
        assert (response.status_code, "Back to the overview" in response.text) == (404, True)
    for path, headers in (("/nowhere", {}), ("/v1/nowhere", html)):
        assert api.get(path, headers=headers).json()["error"]["code"] == "not_found"


def test_the_list_pages_through_every_job(api):
    ids, seen, path = {add(api, tags=["a&b"]) for _ in range(53)}, [], "/jobs?tag=a%26b&model="
    while path:
        page = api.get(path).text
        seen += re.findall(r'href="/jobs/(\w+)', page)
        path = unescape("".join(re.findall(r'rel="next" href="([^"]+)"', page)[:1]))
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
