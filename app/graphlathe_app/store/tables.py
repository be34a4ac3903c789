"""The schema. Each change here needs a revision in `graphlathe_migrations`."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
)

from graphlathe.resources import ACTIVE as ACTIVE
from graphlathe.resources import Status as Status


class Timestamp(TypeDecorator[datetime]):
    """An aware time, kept in UTC. SQLite would otherwise drop the zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


metadata = MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)

# Values that every API process must agree on, such as the service's id.
shared_values = Table(
    "shared_values",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

projects = Table(
    "projects",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("created_at", Timestamp, nullable=False),
    Column("served_at", Timestamp),  # When a worker last took one of its jobs.
    Column("quota", BigInteger),  # In bytes, if it is not the service's default.
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("project_id", ForeignKey("projects.id"), nullable=False),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    Column("read_only", Boolean, nullable=False),
    Column("created_at", Timestamp, nullable=False),
    Column("revoked_at", Timestamp),
)

# Signed-in browsers. As with keys, what is stored cannot be turned back into a cookie.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("key_id", ForeignKey("keys.id"), nullable=False),
    Column("expires_at", Timestamp, nullable=False, index=True),
)

# One row for each stored object. Foreign keys to it are what keep the object from collection.
blobs = Table(
    "blobs",
    metadata,
    Column("key", Text, primary_key=True),  # PROJECT_ID/SHA256
    Column("released", Boolean, nullable=False, index=True),  # A reference to it was dropped.
    Column("project_id", Text),
    Column("size", BigInteger, nullable=False, server_default="0"),
    Index(None, "project_id", "size"),
)

# Keeps a blob while it is being written, before anything else refers to it.
blob_pins = Table(
    "blob_pins",
    metadata,
    Column("id", Text, primary_key=True),
    Column("blob", ForeignKey("blobs.key"), nullable=False, index=True),
    Column("created_at", Timestamp, nullable=False),
)

# What users upload: programs, and inputs to verify or calibrate them on.
files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("project_id", ForeignKey("projects.id"), nullable=False),
    Column("kind", Text, nullable=False),
    Column("name", Text),
    Column("blob", ForeignKey("blobs.key"), nullable=False, index=True),
    Column("size", BigInteger, nullable=False),
    Column("info", JSON(none_as_null=True)),
    Column("created_at", Timestamp, nullable=False),
    Column("used_at", Timestamp, nullable=False, index=True),
    Index(None, "project_id", "kind", "created_at", "id"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("project_id", ForeignKey("projects.id"), nullable=False),
    # The request. A finished job outlives its files, so these ids are not foreign keys.
    Column("program_id", Text, nullable=False),
    Column("inputs_id", Text),
    Column("calibration_id", Text),
    Column("model_name", Text, nullable=False),
    Column("options", JSON, nullable=False),
    Column("target", Text, nullable=False),
    Column("format", Text, nullable=False),  # As asked for; see `result_format`.
    Column("precision", Text, nullable=False, server_default="original"),
    Column("device", Text, nullable=False, default="cpu"),  # What a worker must have.
    Column("use_cache", Boolean, nullable=False, default=True),
    Column("idempotency_key", Text),
    # Its course.
    Column("status", Text, nullable=False),
    Column("stage", Text, nullable=False, default=""),
    Column("progress", Double, nullable=False, default=0),
    Column("attempts", Integer, nullable=False, default=0),
    Column("worker_id", Text),
    Column("lease", Text),
    Column("lease_expires_at", Timestamp),
    Column("not_before", Timestamp),
    Column("error_code", Text),
    Column("error_message", Text),
    Column("created_at", Timestamp, nullable=False),
    Column("started_at", Timestamp),
    Column("finished_at", Timestamp),
    Column("queue_seconds", Double),
    Column("run_seconds", Double),
    # What it made.
    Column("cache_key", Text, index=True),
    Column("cached_from", Text),  # The job whose result and measurements this one repeats.
    Column("report_blob", ForeignKey("blobs.key"), index=True),
    Column("result_blob", ForeignKey("blobs.key"), index=True),
    Column("result_size", BigInteger),
    Column("result_format", Text),
    Column("retained_since", Timestamp, index=True),  # Set for as long as there is a result.
    # Its metrics, from the report.
    Column("hardware", Text),
    Column("threads", Integer),
    Column("sizes", Text),
    Column("setup", Text),  # The same for results that are alike; see `display.likeness`.
    Column("latency_before_ms", Double),
    Column("latency_after_ms", Double),
    Column("speedup", Double),
    Column("speedup_low", Double),
    Column("speedup_high", Double),
    Column("verdict", Text),
    Column("transposes_before", Integer),
    Column("transposes_after", Integer),
    Column("transpose_bytes_before", BigInteger),
    Column("transpose_bytes_after", BigInteger),
    Column("nodes_before", Integer),
    Column("nodes_after", Integer),
    Column("flops_before", BigInteger),
    Column("flops_after", BigInteger),
    Column("size_bytes_before", BigInteger),
    Column("size_bytes_after", BigInteger),
    Column("max_error", Double),
    Index(None, "project_id", "created_at", "id"),
    Index(None, "project_id", "model_name", "created_at", "id"),
    Index(None, "project_id", "model_name", "setup", "created_at", "id"),
    Index(None, "project_id", "hardware"),
    Index(None, "status", "project_id", "created_at", "id"),
    Index(None, "program_id", "created_at", "id"),
    Index(None, "project_id", "idempotency_key", unique=True),
)

# The job's project and time are repeated here so that one index lists a tag's newest jobs.
job_tags = Table(
    "job_tags",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("tag", Text, primary_key=True),
    Column("project_id", Text, nullable=False),
    Column("created_at", Timestamp, nullable=False),
    Index(None, "project_id", "tag", "created_at", "job_id"),
)

job_passes = Table(
    "job_passes",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("name", Text, nullable=False),
    Column("seconds", Double, nullable=False),
    Column("nodes_before", Integer, nullable=False),
    Column("nodes_after", Integer, nullable=False),
    Column("rewrites", Integer, nullable=False),
    Column("refusals", Integer, nullable=False),
    Column("rolled_back", Boolean, nullable=False),
)

job_logs = Table(
    "job_logs",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("text", Text, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("devices", JSON, nullable=False),  # {"cpu": its model, "cuda": its model}
    Column("formats", JSON, nullable=False),
    Column("threads", Integer, nullable=False),
    Column("versions", JSON, nullable=False),
    Column("sandbox", JSON, nullable=False),
    Column("disk_full", Boolean, nullable=False, server_default=false()),
    Column("waiting_for", Text),
    Column("started_at", Timestamp, nullable=False),
    Column("expires_at", Timestamp, nullable=False),  # Live until then, unless it renews.
)
