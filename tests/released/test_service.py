"""A data folder and a Postgres database that a release wrote open whole."""

import hashlib
import json
import shutil
import subprocess
import tarfile

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text

import graphlathe_migrations as migrations
from graphlathe import GraphlatheError, Report
from graphlathe_app.main import create_app
from graphlathe_app.store import access, quota
from tests.dashboard.samples import add_job
from tests.released.make_service import FOLDER
from tests.service.fixtures import open_service, postgres  # noqa: F401
from tests.service.processes import KEY
from tests.support import require_program


@pytest.fixture(params=["sqlite", "postgres"])
def released(request, tmp_path):
    """The service as the release left it, and what the release said of each job."""
    with tarfile.open(FOLDER / f"{request.param}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    url = None
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").new_database()
        psql = [require_program("psql"), url, "-v", "ON_ERROR_STOP=1", "-f", tmp_path / "dump.sql"]
        grant = "GRANT SELECT ON public.metrics_jobs TO PUBLIC"
        subprocess.run([*psql, "-c", grant], check=True, capture_output=True)
    service = open_service(tmp_path, "0002", database_url=url)
    yield service, json.loads((tmp_path / "answers.json").read_text())
    service.engine.dispose()


def upgraded(service):
    migrations.upgrade(service)
    return TestClient(create_app(service), headers={"Authorization": f"Bearer {KEY}"})


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[name], value) for name, value in old.items())
    return new == old


def test_every_job_file_log_and_page_is_there(released):
    service, answers = released
    api = upgraded(service)
    for name, said in answers.items():
        path, job = f"/v1/jobs/{said['job']['id']}", said["job"] | {"waiting_for": None}
        assert holds(api.get(path).json() | {"waiting_for": None}, job), name
        assert api.get(f"{path}/log").text == said["log"]
        assert api.get(path.removeprefix("/v1")).status_code == 200
        program = f"/v1/programs/{job['program_id']}"
        assert api.get(program).json() == said["program"]
        for address, file in (
            (f"{program}/content", said["program"]),
            (f"{path}/result", job["result"]),
        ):
            assert (
                not file or hashlib.sha256(api.get(address).content).hexdigest() == file["sha256"]
            )
        again = api.post("/v1/jobs", json=said["request"], headers={"Idempotency-Key": name})
        assert again.json()["id"] == job["id"]
    [project] = access.list_projects(service.engine)
    with service.engine.connect() as connection:
        stored, _ = quota.standing(connection, service.settings, project.id)
        assert stored == sum(f.stat().st_size for f in service.artifacts.folder.glob("*/*"))
        if connection.dialect.name == "postgresql":
            assert connection.scalar(
                text("SELECT has_table_privilege('public', 'metrics_jobs', 'SELECT')")
            )


def test_stored_jobs_are_compared_by_what_they_ran(released):
    service, answers = released
    api, names = upgraded(service), {said["job"]["id"]: name for name, said in answers.items()}
    [project] = access.list_projects(service.engine)
    elsewhere = api.get(f"/v1/jobs/{answers['elsewhere']['job']['id']}/report").json()
    names[add_job(service, project.id, Report(**elsewhere), tags=["nightly"])] = "new"

    def pairs(**query):
        history = api.get("/v1/metrics/history", params=query).json()["items"]
        return {names[j["id"]]: names[j["previous"]["id"]] for j in history if j["previous"]["id"]}

    assert pairs() == {
        "cached": "first",
        "spelled out": "cached",
        "shaped": "batch 16",
        "new": "elsewhere",
    }
    assert pairs(tag="nightly") == {"spelled out": "first", "new": "elsewhere"}
    assert api.get("/history?model=net").text.count("<figcaption>Latency") == 3
    with service.engine.connect() as connection:
        sizes = connection.scalars(text("SELECT DISTINCT sizes FROM metrics_jobs"))
        assert set(sizes) == {"1x3x8x8", "16x3x8x8", None}


def test_the_wrong_store_stops_the_upgrade_but_lost_reports_need_not(released):
    service, answers = released
    shutil.rmtree(service.artifacts.folder)
    with pytest.raises(GraphlatheError, match="STORAGE_URL"):
        migrations.upgrade(service)
    assert migrations.current(service.engine) == "0002"
    migrations.upgrade(service, without_reports=True)
    history = upgraded(service).get("/v1/metrics/history").json()["items"]
    assert [job["previous"]["id"] for job in history] == [None] * len(answers)
