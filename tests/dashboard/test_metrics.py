import csv
import io
from datetime import UTC, datetime, timedelta

import pytest
from pytest import approx
from sqlalchemy import text

from graphlathe_app.main import create_app
from graphlathe_app.store.metrics_models import SeriesQuery
from graphlathe_app.store.overview import series_and_totals
from tests.dashboard.samples import add_job, make_report
from tests.service.fixtures import new_caller, open_service

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)
FORMULAS = ["=1+1", " +cmd", "-2", "@SUM(A1)", "a;=1", 'b;"=1', "\uff1d1"]


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def api(request, tmp_path_factory):
    """Seven jobs, whose ids are in `.ids`, and another project's jobs."""
    is_postgres = request.param == "postgres"
    url = request.getfixturevalue("postgres").new_database() if is_postgres else None
    service = open_service(tmp_path_factory.mktemp("metrics"), database_url=url)
    app = create_app(service)
    client = new_caller(app, "ours")
    client.service, client.other = service, new_caller(app, "theirs")

    def add(hours, report=None, **more):
        at = MONDAY + timedelta(hours=hours)
        return add_job(service, client.project_id, report, at=at, **more)

    client.ids = [
        add(-1, make_report(10), tags=["nightly", "main"]),
        add(1, make_report(2.5, hardware="CPU B"), tags=["nightly"]),
        add(2, make_report(1.25, options={"precision": "bf16"})),
        add(25, make_report(5, transposes=4), tags=["nightly"]),
        add(25, make_report(5, threads=8), model="other", target="edge"),
        add(26, status="failed"),
        add(27),
    ]
    for name in [*FORMULAS, "net", "modèle, v2"]:
        add_job(service, client.other.project_id, make_report(), name, ["nightly"], MONDAY)
    yield client
    service.engine.dispose()


def ask(api, name, **query):
    response = api.get(f"/v1/metrics/{name}", params=query)
    assert response.status_code == 200, response.text
    if query.get("output") == "csv":
        return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))
    return response.json()


def test_summary(api):
    summary = ask(api, "summary")
    counts = {"total": 7, "succeeded": 5, "failed": 1, "queued": 1, "running": 0, "cancelled": 0}
    assert summary["jobs"] == counts
    assert summary["speedup"] == {"geomean": approx(128**0.2), "min": 1, "max": 8}
    moved = {"before": 40, "after": 12, "bytes_before": 40000, "bytes_after": 12000}
    assert summary["transposes"] == moved
    assert summary["queue_seconds"]["max"] > summary["queue_seconds"]["mean"] > 0


def test_summary_of_nothing(api):
    summary = ask(api, "summary", model="absent")
    assert (summary["jobs"]["total"], summary["speedup"]["geomean"]) == (0, None)
    assert ask(api, "timeseries", model="absent") == {"items": [], "next": None}


@pytest.mark.parametrize(
    ("filters", "total"),
    [
        ({"model": "net"}, 6),
        ({"model": "net' OR '1'='1"}, 0),
        ({"tag": "nightly"}, 3),
        ({"target": "edge"}, 1),
        ({"format": "onnx"}, 0),
        ({"hardware": "CPU B"}, 1),
        ({"since": "2026-03-02"}, 6),
        ({"until": "2026-03-02T02:00:00+01:00"}, 1),
        ({"tag": "nightly", "since": "2026-03-02T01:00:00", "until": "2026-03-03"}, 1),
    ],
)
def test_filters(api, filters, total):
    assert ask(api, "summary", **filters)["jobs"]["total"] == total
    assert len(ask(api, "history", **filters)["items"]) == total


def test_grouping_by_tag_counts_a_job_under_each_of_its_tags(api):
    groups = ask(api, "summary", group_by="tag")["items"]
    found = [(group["group"]["tag"], group["jobs"]["total"]) for group in groups]
    assert found == [("main", 1), ("nightly", 3), (None, 4)]
    beside_main = ask(api, "summary", group_by="tag", tag="main")["items"]
    assert [group["jobs"]["total"] for group in beside_main] == [1, 1]


def test_latency_is_never_pooled_across_unlike_results(api):
    assert ask(api, "summary", model="net")["latency_ms"]["after"] is None
    assert ask(api, "summary", hardware="CPU A")["latency_ms"]["after"] is None
    groups = ask(api, "summary", group_by="hardware,threads,precision", status="succeeded")["items"]
    assert {tuple(group["group"].values()): group["latency_ms"]["after"] for group in groups} == {
        ("CPU A", 2, "bf16"): approx(1.25),
        ("CPU A", 2, "original"): approx(50**0.5),
        ("CPU A", 8, "original"): approx(5),
        ("CPU B", 2, "original"): approx(2.5),
    }
    assert ask(api, "summary", hardware="CPU A", threads=2)["latency_ms"]["after"] is None


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ("day", {"2026-03-01": 1, "2026-03-02": 2, "2026-03-03": 4}),
        ("week", {"2026-02-23": 1, "2026-03-02": 6}),
    ],
)
def test_timeseries(api, interval, expected):
    buckets = ask(api, "timeseries", interval=interval)["items"]
    found = {bucket["start"]: bucket["jobs"]["total"] for bucket in buckets}
    assert found == {f"{day}T00:00:00Z": total for day, total in expected.items()}


def test_the_overviews_totals_are_the_summarys(api):
    with api.service.engine.connect() as connection:
        buckets, totals = series_and_totals(connection, api.project_id, SeriesQuery())
    assert len(buckets) == 3
    for name, expected in ask(api, "summary").items():
        assert totals.model_dump()[name] == approx(expected), name


def test_a_pass_that_was_left_out_has_no_effect(api):
    layout, simplify = ask(api, "passes")["items"]
    names = (
        "jobs",
        "jobs_changed",
        "rewrites",
        "refusals",
        "nodes_removed",
        "rollbacks",
        "seconds",
    )
    assert [simplify[name] for name in names] == [5, 5, 15, 5, 200, 0, 2.5]
    assert [layout[name] for name in names] == [5, 0, 0, 0, 0, 5, 0]
    newest = ask(api, "passes", latest=2, group_by="model")["items"]
    assert [(item["group"]["model"], item["jobs"]) for item in newest[::2]] == [
        ("net", 1),
        ("other", 1),
    ]


def test_history_compares_only_with_a_result_that_was_made_and_timed_alike(api):
    history = ask(api, "history")["items"]
    with_previous = {job["id"]: job["previous"] for job in history if job["previous"]["id"]}
    previous = {"id": api.ids[0], "latency_after_ms": 10, "transposes_after": 2}
    assert with_previous == {api.ids[3]: previous}


@pytest.mark.parametrize(
    ("name", "query"),
    [
        ("history", {}),
        ("history", {"tag": "nightly"}),
        ("summary", {"group_by": "model,tag"}),
        ("timeseries", {"interval": "hour", "group_by": "hardware"}),
        ("passes", {"group_by": "tag"}),
    ],
)
def test_pages_and_csv_hold_every_row_once(api, name, query):
    whole, walked, cursor = ask(api, name, **query)["items"], [], {}
    while True:
        page = ask(api, name, limit=1, **query, **cursor)
        walked += page["items"]
        if page["next"] is None:
            break
        cursor = {"cursor": page["next"]}
    assert walked == whole
    assert len(ask(api, name, output="csv", limit=1, **query)) == len(whole) > 2


def test_the_history_csv_tells_results_apart(api):
    rows = {row["id"]: row for row in ask(api, "history", output="csv")}
    assert rows[api.ids[0]]["tags"] == "main, nightly"
    assert [rows[api.ids[2]][name] for name in ("sizes", "precision", "cached_from")] == [
        "1x8x4x4",
        "bf16",
        "",
    ]


def test_csv_holds_no_formula(api):
    rows = ask(api.other, "summary", group_by="model", output="csv")
    escaped = {"'=1+1", "' +cmd", "'-2", "'@SUM(A1)", "a;'=1", "b;'\"=1", "'\uff1d1"}
    assert {row["model"] for row in rows} == {*escaped, "net", "modèle, v2"}
    assert float(rows[0]["speedup_geomean"]) == approx(2)


def test_compare(api):
    alike = ask(api, "compare", first=api.ids[0], second=api.ids[3])
    figures = {figure["name"]: figure for figure in alike["figures"]}
    assert [figures["latency_after_ms"][side] for side in ("first", "second")] == [10, 5]
    assert alike["timing_differs_by"] == alike["settings"] == []
    unlike = ask(api, "compare", first=api.ids[0], second=api.ids[1])
    comparable = {figure["name"]: figure["comparable"] for figure in unlike["figures"]}
    assert unlike["timing_differs_by"] == ["hardware"]
    assert (comparable["latency_after_ms"], comparable["transposes_after"]) == (False, True)


def test_only_a_projects_own_results_can_be_compared(api):
    def status(client, second):
        query = {"first": api.ids[0], "second": second}
        return client.get("/v1/metrics/compare", params=query).status_code

    assert (status(api.other, api.ids[1]), status(api, api.ids[5])) == (404, 409)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("summary?modle=net", "modle"),
        ("summary?group_by=colour", "group_by"),
        ("summary?since=yesterday", "since"),
        ("summary?since=0001-01-01T00:00:00%2B05:00", "1970"),
        ("timeseries?cursor=-1", "cursor"),
        ("history?cursor=5", "cursor"),
        ("passes?limit=0", "limit"),
    ],
)
def test_a_bad_question_names_its_cause(api, path, cause):
    response = api.get(f"/v1/metrics/{path}")
    assert response.status_code == 422
    assert cause in response.json()["error"]["message"]


def test_the_views_join_as_documented(api):
    query = """
        SELECT model, sum(rewrites), max(speedup)
        FROM metrics_jobs JOIN metrics_tags USING (job_id) JOIN metrics_passes USING (job_id)
        WHERE project = 'ours' AND tag = 'nightly' AND NOT rolled_back GROUP BY model
    """
    with api.service.engine.connect() as connection:
        assert connection.execute(text(query)).all() == [("net", 9, 4)]
