"""The questions that the metrics queries take, and the answers that they give."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from graphlathe.options import Format, Name, Precision, Target
from graphlathe.resources import Status

Dimension = Literal[
    "model", "tag", "target", "format", "precision", "hardware", "threads", "sizes", "setup"
]
Interval = Literal["minute", "hour", "day", "week"]


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("the year must be from 1970 to 9998")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _split_at_commas(given: Any) -> Any:
    parts = [given] if isinstance(given, str) else given
    return list(dict.fromkeys(name.strip() for part in parts for name in part.split(",")))


Moment = Annotated[datetime, AfterValidator(_in_utc)]


class Filters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: Name | None = None
    tag: Name | None = None
    target: Target | None = None
    format: Format | None = Field(default=None, description="As the job asked for it.")
    precision: Precision | None = None
    hardware: Name | None = None
    threads: int | None = Field(default=None, ge=1, le=2**16)
    sizes: str | None = Field(default=None, description="Of the inputs that were timed.")
    setup: Name | None = Field(default=None, description="Results that are alike share one.")
    status: Status | None = None
    since: Moment | None = Field(
        default=None, description="Submitted then or later; UTC if it has no zone."
    )
    until: Moment | None = Field(default=None, description="Submitted before then.")


class Paged(Filters):
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: str | None = Field(
        default=None, max_length=200, description="The `next` of the page before."
    )
    output: Literal["json", "csv"] = Field(
        default="json", description="CSV holds the rows of every page."
    )


class Grouped(Paged):
    group_by: Annotated[list[Dimension], BeforeValidator(_split_at_commas)] = []


class SeriesQuery(Grouped):
    interval: Interval = Field(default="day", description="In UTC; weeks start on Monday.")


class PassesQuery(Grouped):
    latest: int = Field(
        default=1000, ge=1, le=10**7, description="How many of the newest results to read."
    )


class JobCounts(BaseModel):
    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


class Speedup(BaseModel):
    geomean: float | None
    min: float | None
    max: float | None


class Transposes(BaseModel):
    """Summed over the jobs that succeeded."""

    before: int
    after: int
    bytes_before: int
    bytes_after: int


class Durations(BaseModel):
    mean: float | None
    max: float | None


class Latencies(BaseModel):
    """Geometric means. Null unless `hardware` or `setup` is asked for, and the jobs are alike."""

    before: float | None = None
    after: float | None = None


class Summary(BaseModel):
    group: dict[Dimension, str | int | None] = {}
    jobs: JobCounts
    speedup: Speedup
    transposes: Transposes
    latency_ms: Latencies = Latencies()
    queue_seconds: Durations
    run_seconds: Durations = Field(description="Without the jobs that the result cache answered.")
    cached: int = Field(description="Jobs that the result cache answered.")


class Bucket(Summary):
    start: datetime


class PassEffect(BaseModel):
    group: dict[Dimension, str | int | None] = {}
    name: str
    jobs: int = Field(description="Jobs in which the pass ran.")
    jobs_changed: int
    rewrites: int
    refusals: int
    nodes_removed: int
    rollbacks: int
    seconds: float


class Previous(BaseModel):
    """The model's last like result before this one. Under a `tag` filter, with that tag."""

    id: str | None
    latency_after_ms: float | None
    transposes_after: int | None


class HistoryEntry(BaseModel):
    id: str
    model: str
    created_at: datetime
    status: Status
    target: str
    format: str
    hardware: str | None
    threads: int | None
    speedup: float | None
    verdict: str | None
    latency_before_ms: float | None
    latency_after_ms: float | None
    transposes_before: int | None
    transposes_after: int | None
    max_error: float | None
    queue_seconds: float | None
    run_seconds: float | None
    previous: Previous
    tags: list[str]
    sizes: str | None
    precision: str
    setup: str | None
    cached_from: str | None
