"""What each job really ran, sessions that can end, storage quotas and calibration files."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa
from alembic import context, op
from pydantic import ValidationError

from graphlathe.display import likeness
from graphlathe.errors import GraphlatheError
from graphlathe.report import Report
from graphlathe_app.store.artifacts import Artifacts, Damaged
from graphlathe_app.store.transitions import storable

revision = "0003"
down_revision = "0002"

log = logging.getLogger("graphlathe_migrations")

_METRICS_JOBS = """
    SELECT jobs.id AS job_id, projects.name AS project, jobs.model_name AS model,
        jobs.created_at, finished_at, status, error_code, target, format, result_format,
        hardware, threads, cached_from, queue_seconds, run_seconds,
        speedup, speedup_low, speedup_high, verdict, latency_before_ms, latency_after_ms,
        transposes_before, transposes_after, transpose_bytes_before, transpose_bytes_after,
        nodes_before, nodes_after, flops_before, flops_after,
        size_bytes_before, size_bytes_after, max_error, sizes, jobs.precision, setup
    FROM jobs JOIN projects ON projects.id = jobs.project_id
"""


def upgrade() -> None:
    _change_tables()
    op.execute("DELETE FROM shared_values WHERE name = 'session-secret'")
    jobs = sa.table("jobs", sa.column("precision"), sa.column("options", sa.JSON))
    precision = jobs.c.options["precision"].as_string()
    op.execute(sa.update(jobs).where(precision != "original").values(precision=precision))
    op.execute(
        """
        UPDATE blobs SET project_id = substr(key, 1, length(key) - 65), size = coalesce(
            (SELECT max(files.size) FROM files WHERE blob = key),
            (SELECT max(result_size) FROM jobs WHERE result_blob = key), 0)
        """
    )
    _read_reports(**context.config.attributes["reports"])
    for table, *columns in (
        ("sessions", "expires_at"),
        ("blobs", "project_id", "size"),
        ("jobs", "project_id", "model_name", "setup", "created_at", "id"),
        ("jobs", "project_id", "hardware"),
    ):
        op.create_index("_".join(["ix", table, *columns]), table, columns)
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW metrics_jobs")
        op.execute(f"CREATE VIEW metrics_jobs AS {_METRICS_JOBS}")
    else:  # Dropping it would lose what was granted on it.
        op.execute(f"CREATE OR REPLACE VIEW metrics_jobs AS {_METRICS_JOBS}")


def _change_tables() -> None:
    op.create_table(
        "sessions",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("key_id", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["key_id"], ["keys.id"], name="fk_sessions_key_id"),
        sa.PrimaryKeyConstraint("digest", name="pk_sessions"),
    )
    op.add_column("projects", sa.Column("quota", sa.BigInteger()))
    op.add_column("blobs", sa.Column("project_id", sa.Text()))
    op.add_column("blobs", sa.Column("size", sa.BigInteger(), nullable=False, server_default="0"))
    for name in ("calibration_id", "sizes", "setup"):
        op.add_column("jobs", sa.Column(name, sa.Text()))
    precision = sa.Column("precision", sa.Text(), nullable=False, server_default="original")
    op.add_column("jobs", precision)
    op.drop_column("jobs", "request_digest")
    op.add_column(
        "workers", sa.Column("disk_full", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("workers", sa.Column("waiting_for", sa.Text()))


def _read_reports(artifacts: Artifacts, may_be_lost: bool) -> None:
    """Only its report says which sizes a job timed. One without it is compared with no other."""

    def read(key: str) -> dict[str, Any] | None:
        try:
            content = artifacts.read(key)
        except Damaged:
            return None
        row: dict[str, Any] = {"key": key, "size": len(content), "sizes": None, "setup": None}
        try:
            report = Report.model_validate_json(content)
        except ValidationError:
            return row
        sizes = likeness.timed_sizes(report)
        return row | {"sizes": sizes and storable(sizes), "setup": likeness.setup_id(report)}

    connection = op.get_bind()
    stored = sa.text("SELECT DISTINCT report_blob FROM jobs WHERE report_blob IS NOT NULL")
    keys, found, understood = connection.scalars(stored).all(), 0, 0
    with ThreadPoolExecutor(16) as readers:
        for start in range(0, len(keys), 1000):
            if rows := list(filter(None, readers.map(read, keys[start : start + 1000]))):
                for change in (
                    "UPDATE jobs SET sizes = :sizes, setup = :setup WHERE report_blob = :key",
                    "UPDATE blobs SET size = :size WHERE key = :key",
                ):
                    connection.execute(sa.text(change), rows)
            found += len(rows)
            understood += sum(row["setup"] is not None for row in rows)
    if keys and not found and not may_be_lost:
        raise GraphlatheError(
            "The upgrade reads the jobs' reports, and the artifact store holds none of them. "
            "Nothing was changed. Check GRAPHLATHE_STORAGE_URL and the data folder or, if the "
            "reports are lost, run `graphlathe migrate --without-reports`."
        )
    if unread := len(keys) - understood:
        log.warning("%d reports cannot be read, so their jobs are compared with no other", unread)
