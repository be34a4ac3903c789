"""A process that stops inside a transaction on Postgres holds nobody up for long."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import update
from sqlalchemy.exc import OperationalError

from graphlathe_app.main import create_app
from graphlathe_app.store import database, sweeper, tables
from tests.service.fixtures import new_caller, open_service
from tests.service.processes import until
from tests.service.programs import submit
from tests.service.test_store import take


@pytest.fixture
def api(postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_IDLE_SECONDS", 2)
    monkeypatch.setattr(database, "_LOCK_SECONDS", 4)
    service = open_service(tmp_path, database_url=postgres.new_database())
    with new_caller(create_app(service), "default") as client:
        client.service = service
        yield client
    service.engine.dispose()


def test_heartbeats_that_never_commit_block_neither_cancels_nor_the_sweeper(api):
    cancelled, lost = submit(api), submit(api)
    for _ in range(2):
        take(api.service, seconds=-1)
    other = new_caller(api.app, "other")
    with api.service.engine.connect() as stopped, ThreadPoolExecutor(30) as pool:
        stopped.execute(update(tables.jobs).values(progress=0.5))
        cancels = [pool.submit(api.post, f"/v1/jobs/{cancelled}/cancel") for _ in range(30)]
        assert other.get("/v1/jobs").status_code == 200
        assert {cancel.result().status_code for cancel in cancels} == {200}
        sweeper.sweep(api.service)
        until(lambda: api.get(f"/v1/jobs/{lost}").json()["status"] == "queued")
        # When it goes on, it meets the error that workers wait out and the API answers 503 to.
        with pytest.raises(OperationalError):
            stopped.commit()


def test_a_lock_of_another_program_is_not_waited_for_without_end(api):
    job_id = submit(api)
    with psycopg.connect(api.service.settings.database) as stranger:
        stranger.execute("SELECT * FROM jobs FOR UPDATE")
        assert api.post(f"/v1/jobs/{job_id}/cancel").json()["error"]["code"] == "unavailable"
    assert api.post(f"/v1/jobs/{job_id}/cancel").status_code == 200
