"""Starting jobs and following lists in Chromium, where things go less than smoothly."""

import os
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from graphlathe_app.store import transitions
from tests.dashboard.browser import button, sign_in
from tests.dashboard.samples import make_report
from tests.service.processes import Server
from tests.service.programs import tiny
from tests.service.proxies import mounting_proxy

JOB = re.compile(r"/jobs/\w+$")


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "net.pt2").write_bytes(tiny())
    return path


def choose(page, url, model):
    """A job for a GPU stays in the queue, which is as far as these tests follow it."""
    page.goto(f"{url}/new")
    page.locator("[name=program_id]").set_input_files(model)
    page.get_by_label("Target").select_option("cuda")


def listed(page, url, what="jobs"):
    return page.request.get(f"{url}/v1/{what}").json()["items"]


@pytest.mark.parametrize("sent_before", [False, True])
def test_a_file_that_was_overwritten_is_asked_for_again(embedded, page, add, model, sent_before):
    choose(page, embedded.url, model)
    page.get_by_label("Tags").fill("x" * 300)
    if sent_before:
        button(page, "Optimize").click()
        expect(page.get_by_role("alert")).to_contain_text("tags")
    page.get_by_label("Tags").fill("")
    model.write_bytes(tiny(1))
    os.utime(model, (0, model.stat().st_mtime + 5))
    button(page, "Optimize").click()
    expect(page.get_by_role("alert")).to_have_text(
        "net.pt2 has changed since you chose it. Choose it again."
    )
    page.locator("[name=program_id]").set_input_files(model)
    button(page, "Optimize").click()
    page.wait_for_url(JOB)
    [job] = listed(page, embedded.url)
    assert page.request.get(
        f"{embedded.url}/v1/programs/{job['program_id']}/content"
    ).body() == tiny(1)


def test_a_hidden_mistake_is_shown_and_two_clicks_make_one_job(embedded, page, add, model):
    choose(page, embedded.url, model)
    more, field = page.get_by_text("More options"), page.get_by_label("Tuning seconds")
    more.click()
    field.fill("-1")
    more.click()
    button(page, "Optimize").click()
    expect(field).to_be_focused()
    field.fill("")
    # The job's page is withheld, as on a slow network, so that the form stays.
    page.route(re.compile(r":\d+/jobs/\w+$"), lambda route: route.fulfill(status=204))
    for again in (button(page, "Optimize").click, lambda: page.evaluate("upload.requestSubmit()")):
        with page.expect_request(re.compile(r":\d+/jobs/\w+$")):
            again()
        expect(button(page, "Optimize")).to_be_disabled()
    assert len(listed(page, embedded.url)) == 1


def test_a_failed_job_is_edited_without_another_upload(embedded, page, add, model, store):
    url, sent = embedded.url, {"headers": {"Sec-Fetch-Site": "same-origin"}}
    program = page.request.post(f"{url}/v1/programs", data=tiny(), **sent).json()["id"]
    inputs = page.request.post(f"{url}/v1/inputs", data=b"inputs", **sent).json()["id"]
    options = {"target": "cuda", "shapes": {"absent": [1]}, "portable": True, "tuning_seconds": 0}
    options |= {"accelerator": {"name": "mine", "runtime": "cuda"}, "disable": ["layout", "fusion"]}
    request = {
        "program_id": program,
        "inputs_id": inputs,
        "tags": ["a, b", "c"],
        "options": options,
    }
    first = page.request.post(f"{url}/v1/jobs", data=request, **sent).json()
    claimed = transitions.claim(store.engine, first["id"], "worker", 60)
    transitions.fail(store.engine, claimed, "invalid_options", "No input is called absent.")

    page.goto(f"{url}/jobs/{first['id']}")
    page.get_by_role("link", name="Edit and run").click()
    expect(page.get_by_text("No input is called absent.")).to_be_visible()
    page.get_by_label("Shapes").fill("input=1,3,16,16")
    page.locator("[name=calibration_id]").set_input_files(model)
    button(page, "Optimize").click()
    page.wait_for_url(JOB)
    second = listed(page, url)[0]
    assert second["options"] == first["options"] | {"shapes": {"input": [1, 3, 16, 16]}}
    assert all(second[name] == first[name] for name in ("program_id", "inputs_id", "tags"))
    assert second["calibration_id"] == listed(page, url, "inputs")[0]["id"] != inputs


def test_open_pages_follow_the_jobs_and_keep_the_focus_and_the_ticks(embedded, page, add, store):
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    add(make_report(), "done")
    waiting = add(model="late")
    expect(page.get_by_label("Totals")).to_contain_text("1 queued, 1 succeeded")
    page.goto(f"{embedded.url}/jobs")
    box = page.get_by_role("checkbox")
    box.check()
    transitions.fail(store.engine, transitions.claim(store.engine, waiting, "w", 60), "x", "x")
    expect(page.get_by_role("row").nth(1)).to_contain_text("failed")
    expect(box).to_be_checked()
    expect(box).to_be_focused()


def test_a_long_list_works_by_keyboard_and_on_a_phone(embedded, page, add):
    for _ in range(51):
        add(make_report())
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("/history?model=net", "/jobs"):
        page.goto(embedded.url + path)
        for _ in range(25):
            page.keyboard.press("Tab")
            if focused := page.evaluate("document.activeElement.rel == 'next'"):
                break
        assert focused
    row = page.get_by_role("row").nth(1)
    row.get_by_role("time").scroll_into_view_if_needed()
    expect(row.get_by_role("link", name="net")).to_be_in_viewport()
    expect(row.get_by_role("time")).to_have_text(re.compile(r"\d\d.* (UTC|GMT\S*|[A-Z]{3,4})$"))


def test_the_dashboard_lives_under_a_proxys_sub_path(page, model, tmp_path):
    failed = []
    page.on("response", lambda answer: answer.status >= 400 and failed.append(answer.url))
    with (
        Server(tmp_path, root_path="/tools/lathe/") as server,
        mounting_proxy(server.port, "/tools/lathe") as url,
    ):
        sign_in(page, SimpleNamespace(url=url, key=server.key))
        expect(page.locator(".snippet")).to_contain_text(f"--server {url}")
        choose(page, url, model)
        button(page, "Optimize").click()
        button(page, "Cancel").click()
        expect(page.get_by_text("The job was cancelled")).to_be_visible()
        for path in (page.url.removeprefix(url), "/", "/jobs", "/models", "/history?model=net"):
            page.goto(url + path)
            links = page.locator("[href], [src]").evaluate_all(
                "all => all.map(e => e.href || e.src)"
            )
            assert all(link.startswith(f"{url}/") for link in links), path
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/workers").first).to_be_visible()
        page.go_back()
        button(page, "Sign out").click()
        page.wait_for_url(f"{url}/login")
        # A proxy may also pass the sub-path on, and probes come without it.
        for path in (
            "/tools/lathe",
            "/tools/lathe/assets/api.js",
            "/tools/lathe/v1/jobs",
            "/readyz",
        ):
            assert server.http.get(path).status_code == 200
    assert failed == []
