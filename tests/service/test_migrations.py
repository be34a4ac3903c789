from datetime import UTC, datetime

from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData, insert

import graphlathe_migrations as migrations
from graphlathe_app.store import jobs
from graphlathe_app.store.tables import metadata
from tests.service.fixtures import open_service


def test_the_migrations_build_the_schema_that_the_code_uses(service):
    with service.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_data_from_the_first_schema_survives_every_later_one(database_url, tmp_path):
    first, *later = migrations.revisions()
    service = open_service(tmp_path, first, database_url=database_url)
    engine = service.engine
    old = MetaData()
    old.reflect(engine)
    made = {"created_at": datetime(2027, 1, 1, tzinfo=UTC)}
    job = {"id": "j", "project_id": "p", "program_id": "f", "model_name": "net", "options": {}}
    job |= {"target": "cpu", "format": "pt2", "device": "cpu", "use_cache": True, "attempts": 1}
    job |= {"status": "succeeded", "stage": "", "progress": 1, "hardware": "A CPU", "speedup": 1.5}
    with engine.begin() as connection:
        connection.execute(insert(old.tables["projects"]).values(id="p", name="p", **made))
        connection.execute(insert(old.tables["jobs"]).values(**job, **made))
        tag = {"job_id": "j", "project_id": "p", "tag": "kept"}
        connection.execute(insert(old.tables["job_tags"]).values(**tag, **made))
    for revision in (*later, "head"):
        migrations.upgrade(service, revision)
    found = jobs.get(engine, "p", "j")
    assert (found.tags, found.metrics.speedup) == (["kept"], 1.5)
    assert found.created_at == made["created_at"]
    engine.dispose()
