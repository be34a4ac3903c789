"""Faults in mid-job, with the API, a Celery worker, Postgres and Redis as real processes."""

import hashlib
import json
from types import SimpleNamespace

import pytest
import redis as redis_client

from graphlathe_app.store import broker
from tests.service.processes import Postgres, Redis, Server, Worker, gone, until
from tests.service.programs import TROUBLES, finished, holding, submit, troubled


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Postgres() as postgres, Redis(folder) as redis:
        shared = {"database_url": postgres.new_database(), "broker_url": redis.url}
        shared |= {"storage_url": (folder / "artifacts").as_uri(), "lease_seconds": 4}
        shared |= {"lock_dir": folder / "locks"}
        with (
            Server(folder / "api", **shared) as api,
            Worker(folder / "worker", shutdown_seconds=0, **shared, **TROUBLES) as worker,
        ):
            parts = {"postgres": postgres, "redis": redis, "api": api, "worker": worker}
            yield SimpleNamespace(**parts, settings=shared)


@pytest.fixture
def held(cluster, tmp_path):
    """A running job. `finish()` lets it go, and checks that it ends well and only once."""
    http, gate = cluster.api.http, tmp_path / "gate"
    gate.touch()
    job_id = submit(http, troubled("hold", gate))

    def finish():
        gate.unlink(missing_ok=True)
        job = finished(http, job_id)
        result = http.get(f"/v1/jobs/{job_id}/result").content
        assert hashlib.sha256(result).hexdigest() == job["result"]["sha256"]
        assert http.get(f"/v1/jobs/{job_id}/log").text.count("Succeeded.") == 1
        return job

    yield SimpleNamespace(id=job_id, pids=holding(http, job_id), gate=gate, finish=finish)
    gate.unlink(missing_ok=True)


def test_a_message_that_comes_twice_runs_the_job_once(cluster, held):
    celery = broker.connect(cluster.redis.url)
    for _ in range(2):
        broker.announce(celery, held.id, "cpu", "pt2")
    assert held.finish()["attempts"] == 1
    with redis_client.from_url(cluster.redis.url) as queue:
        until(lambda: not queue.exists(broker.queue_name("cpu", "pt2"), "unacked"))
    lines = [json.loads(line) for line in cluster.worker.log.read_text().splitlines()]
    events = [line["message"] for line in lines if line.get("job_id") == held.id]
    assert events == ["Started", "Succeeded"]


def test_the_api_is_killed(cluster, held):
    cluster.api.kill()
    cluster.api.start()
    assert held.finish()["attempts"] == 1


def test_redis_is_flushed_stopped_and_started(cluster, held):
    http = cluster.api.http
    unannounced = [submit(http)]
    with redis_client.from_url(cluster.redis.url) as queue:
        queue.flushall()
    cluster.redis.kill()
    unannounced.append(submit(http))
    assert http.get("/readyz").json()["broker"] == "down"
    assert held.finish()["attempts"] == 1
    for job_id in unannounced:
        finished(http, job_id)
    cluster.redis.start()
    assert http.get("/readyz").json()["broker"] == "up"
    finished(http, submit(http))
    with redis_client.from_url(cluster.redis.url) as queue:
        until(lambda: not queue.exists(broker.queue_name("cpu", "pt2")))


def test_postgres_is_away_when_the_job_ends(cluster, held):
    cluster.postgres.stop()
    try:
        for path in ("/readyz", f"/v1/jobs/{held.id}"):
            response = cluster.api.http.get(path)
            assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
        held.gate.unlink()
        gone(held.pids[0], seconds=120)
    finally:
        cluster.postgres.start()
    held.finish()


def test_a_frozen_worker_loses_its_lease_and_cannot_publish(cluster, held):
    http = cluster.api.http
    with cluster.worker.frozen():
        held.gate.unlink()
        gone(held.pids[0], seconds=120)
        until(lambda: http.get(f"/v1/jobs/{held.id}").json()["waiting_for"])
    assert held.finish()["attempts"] == 2


def test_a_frozen_workers_cores_and_job_go_to_one_that_waits(cluster, held, tmp_path):
    http = cluster.api.http
    with Worker(tmp_path, "--name", "second", **cluster.settings, **TROUBLES) as second:
        until(lambda: any(worker["waiting_for"] for worker in http.get("/v1/workers").json()))
        with cluster.worker.frozen():
            assert gone(*held.pids)  # It would share the cores with the next job.
            assert held.finish()["attempts"] == 2
    assert "started on second" in http.get(f"/v1/jobs/{held.id}/log").text
    assert "loses its turn" in second.log.read_text()


def test_the_worker_is_killed(cluster, held):
    cluster.worker.kill()
    assert gone(*held.pids)
    cluster.worker.start()
    assert held.finish()["attempts"] == 2


def test_a_worker_that_is_stopped_hands_its_job_back(cluster, held):
    assert cluster.worker.stop() == 0
    try:
        assert gone(*held.pids)
        job = cluster.api.http.get(f"/v1/jobs/{held.id}").json()
        assert (job["status"], job["attempts"]) == ("queued", 0)
        until(lambda: cluster.api.http.get("/v1/workers").json() == [])
    finally:
        cluster.worker.start()
    assert held.finish()["attempts"] == 1
