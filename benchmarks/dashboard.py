"""How long the dashboard's queries and pages take with many jobs in Postgres."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import psycopg

from benchmarks.common import print_columns, print_header, print_row
from graphlathe_app.store.access import list_projects
from tests.dashboard.samples import add_job, graph, make_report
from tests.service.fixtures import open_service
from tests.service.processes import Postgres, Server

# One project, a job every five minutes going back from now: 200 models, 4 kinds of hardware,
# 3 of 21 tags, 1 job in 20 failed. Each row is a copy of a real job's, so it is as wide.
_GROW = """
SET session_replication_role = replica; -- Skips the foreign key checks.
CREATE TEMPORARY TABLE new AS
SELECT copy.* FROM jobs AS real, generate_series({first}, {last}) AS n,
jsonb_populate_record(real, jsonb_build_object(
    'id', md5(n::text), 'model_name', 'model-' || n % 200, 'idempotency_key', md5(n::text),
    'created_at', now() - n * interval '5 minutes',
    'status', CASE WHEN n % 20 = 7 THEN 'failed' ELSE 'succeeded' END,
    'target', (ARRAY['cpu', 'cuda', 'edge'])[n % 3 + 1],
    'hardware', 'A processor with a long name (family 6, model ' || n / 200 % 4 || ')',
    'setup', substr(md5(n % 3 || ' ' || n / 200 % 4), 1, 16),
    'speedup', 1 + random() * 2, 'latency_after_ms', 3 + random() * 7,
    'queue_seconds', random() * 5, 'run_seconds', 20 + random() * 60)) AS copy
WHERE real.id = '{job}';
INSERT INTO jobs SELECT * FROM new ORDER BY created_at;
INSERT INTO job_tags (job_id, tag, project_id, created_at)
SELECT id, tag, project_id, created_at
FROM new, unnest(ARRAY['nightly', 'team-' || substr(id, 1, 1), 'arch-' || ascii(id) % 4]) AS tag;
INSERT INTO job_passes
SELECT id, position, 'pass-' || position, random(), 100, 90, position % 5, 1, false
FROM new, generate_series(0, {passes} - 1) AS position WHERE status = 'succeeded';
DROP TABLE new;
"""
AGGREGATES = [
    "/v1/metrics/summary",
    "/v1/metrics/summary?group_by=model",
    "/v1/metrics/summary?group_by=hardware,target",
    "/v1/metrics/summary?group_by=tag",
    "/v1/metrics/summary?tag=nightly",
    "/v1/metrics/summary?model=model-1",
    "/v1/metrics/timeseries?limit=1000",
    "/v1/metrics/timeseries?interval=week&tag=team-a",
    "/v1/metrics/passes",
    "/",
    "/?tag=nightly",
    "/models",
]
LOOKUPS = [
    "/v1/metrics/history?model=model-1",
    "/v1/metrics/compare?first={job}&second={other}",
    "/activity",
    "/state",
    "/jobs",
    "/jobs?tag=team-a",
    "/jobs?status=failed",
    "/jobs?cursor={deep}",
    "/history?model=model-1",
    "/jobs/{job}",
    "/compare?first={job}&second={other}",
]


def grow(url: str, job: str, first: int, last: int, passes: int) -> None:
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(_GROW.format(first=first, last=last, job=job, passes=passes))
        connection.execute("VACUUM ANALYZE")


def p95_ms(http: httpx.Client, path: str, calls: int) -> float:
    samples = []
    for _ in range(calls + 2):
        started = time.perf_counter()
        http.get(path).raise_for_status()
        samples.append(1000 * (time.perf_counter() - started))
    return statistics.quantiles(samples[2:], n=20, method="inclusive")[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--more-jobs", type=int, default=1_000_000, help="for lists and job pages")
    parser.add_argument("--calls", type=int, default=40)
    arguments = parser.parse_args()
    few, many = arguments.jobs, arguments.more_jobs
    print_header()
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        url = postgres.new_database()
        # No job is queued, so the server's own worker stays idle.
        with Server(folder, database_url=url) as server:
            service = open_service(Path(folder), database_url=url)
            [project] = list_projects(service.engine)
            report = make_report(graphs={"before": graph(500), "after": graph(300)})
            job, other = (
                add_job(service, project.id, report, "model-1", device="none") for _ in range(2)
            )
            deep = f"{int((time.time() - 150 * few) * 1e6)}-0"  # Halfway down the list.

            def timed(paths: list[str]) -> dict[str, float]:
                ids = {"job": job, "other": other, "deep": deep}
                return {p: p95_ms(server.http, p.format(**ids), arguments.calls) for p in paths}

            grow(url, job, 1, few, passes=16)
            first = timed(AGGREGATES + LOOKUPS)
            grow(url, job, few + 1, many, passes=0)  # Lists and job pages read no pass rows.
            second = timed(LOOKUPS)
    print(f"p95 of {arguments.calls} requests over HTTP, with every job in one project\n")
    print_columns(["Request", f"{few:,} jobs", f"{many:,} jobs"])
    for path, value in first.items():
        print_row(
            [f"`{path}`", f"{value:.0f} ms", f"{second[path]:.0f} ms" if path in second else ""]
        )


if __name__ == "__main__":
    main()
