"""Brings a database's schema up to date."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine

from graphlathe_app.service import Service
from graphlathe_app.store.database import allow_waiting

_LOCK = 0x6C61746865  # Any number, as long as every process uses the same one.


def configuration(connection: Connection | None = None, **reports: object) -> Config:
    config = Config(attributes={"connection": connection, "reports": reports})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def revisions() -> list[str]:
    """Every revision that this release knows, oldest first."""
    scripts = ScriptDirectory.from_config(configuration())
    return [script.revision for script in scripts.walk_revisions()][::-1]


def current(engine: Engine) -> str | None:
    with engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def upgrade(service: Service, revision: str = "head", without_reports: bool = False) -> None:
    """Migrate in one transaction. Processes that start together take turns."""
    with service.engine.begin() as connection:
        allow_waiting(connection, idle=600, lock=3600)
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")
        reports = {"artifacts": service.artifacts, "may_be_lost": without_reports}
        command.upgrade(configuration(connection, **reports), revision)
