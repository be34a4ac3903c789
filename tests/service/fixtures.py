"""Fixtures for any test of the service. Import the ones you need into a conftest.py."""

import pytest
from fastapi.testclient import TestClient

import graphlathe_migrations
from graphlathe_app.main import create_app
from graphlathe_app.service import Service
from graphlathe_app.settings import Settings
from graphlathe_app.store import access
from tests.service.processes import Postgres, Redis, Server


def open_service(folder, revision="head", **settings):
    """A migrated `Service` that ignores this process's GRAPHLATHE_* variables."""
    defaults = {"data_dir": folder / "data", "lock_dir": folder / "locks"}
    service = Service.open(Settings(_env_prefix="GRAPHLATHE_UNSET_", **defaults | settings))
    graphlathe_migrations.upgrade(service, revision)
    return service


def new_caller(app, project, read_only=False):
    """A test client with a new key for the project of that name, which is made if need be."""
    engine = app.state.service.engine
    known = {row.name: row.id for row in access.list_projects(engine)}
    project_id = known.get(project) or access.create_project(engine, project)
    key_id, key = access.create_key(engine, project, read_only=read_only)
    client = TestClient(app, headers={"Authorization": f"Bearer {key}"})
    client.project_id, client.key_id, client.key = project_id, key_id, key
    return client


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def service(database_url, tmp_path):
    service = open_service(tmp_path, database_url=database_url)
    yield service
    service.engine.dispose()


@pytest.fixture
def api(service):
    """A client of the API in this process, on each database, with no worker."""
    with new_caller(create_app(service), "default") as client:
        yield client


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """A running `graphlathe serve`, with `.url`, `.key`, `.http` and `.data_dir`."""
    with Server(tmp_path_factory.mktemp("embedded")) as server:
        yield server
