"""What the REST API sends and receives. The service and the client share these models."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from graphlathe.options import Options

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE = ("queued", "running")
Label = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f]+$")]
# A result in any other format is a bundle, which travels as a zip.
SINGLE_FILE_FORMATS = ("pt2", "tflite", "pte")


def result_name(model: str, format: str) -> str:
    """What a result's download is called: a name that no browser or file system would change."""
    stem = re.sub(r"[^\w .,+=@()-]", "_", model).strip(" .")
    stem = stem.encode()[:200].decode(errors="ignore") or "model"
    return f"{stem}.optimized.{format if format in SINGLE_FILE_FORMATS else 'zip'}"


class Problem(BaseModel):
    code: str = Field(description="A stable name for programs to test.")
    message: str = Field(description="The cause, for people.")


class Page[Item](BaseModel):
    items: list[Item] = Field(description="Newest first.")
    next: str | None = Field(description="The `cursor` of the next page, if there is one.")


class StoredFile(BaseModel):
    """An uploaded program, or a file of inputs."""

    id: str
    name: str | None
    size: int
    sha256: str
    created_at: datetime
    info: dict[str, Any] | None = Field(description="A program's device, inputs and operators.")


class Upload(BaseModel):
    """A file that is being sent in pieces."""

    id: str
    offset: int = Field(description="How many bytes have arrived.")


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    program_id: Label
    options: Options = Field(default_factory=lambda: Options.parse({}))
    inputs_id: Label | None = Field(None, description="Uploaded inputs to verify the result on.")
    calibration_id: Label | None = Field(None, description="Uploaded inputs to calibrate on.")
    model_name: Label | None = Field(None, description="Default: the program's file name.")
    tags: list[Label] = Field([], max_length=50)
    use_cache: bool = Field(True, description="Accept the result of an identical earlier job.")


class JobResult(BaseModel):
    format: str = Field(description="`pt2`, `tflite` and `pte` are one file; any other is a zip.")
    size: int
    sha256: str


class JobMetrics(BaseModel):
    """The report's headline figures. A dry run has no timing and no error."""

    hardware: str
    threads: int | None
    sizes: str | None = Field(None, description="Of the inputs that were timed.")
    setup: str | None = Field(None, description="The same for results that are alike.")
    latency_before_ms: float | None
    latency_after_ms: float | None
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    verdict: str | None
    transposes_before: int | None
    transposes_after: int | None
    transpose_bytes_before: int | None
    transpose_bytes_after: int | None
    nodes_before: int | None
    nodes_after: int | None
    flops_before: int | None
    flops_after: int | None
    size_bytes_before: int | None
    size_bytes_after: int | None
    max_error: float | None


class Job(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    id: str
    status: Status
    stage: str
    progress: float = Field(description="From 0 to 1.")
    waiting_for: str | None = Field(description="Set while no live worker can run this job.")
    error: Problem | None
    model_name: str
    tags: list[str]
    program_id: str
    inputs_id: str | None
    calibration_id: str | None = None
    options: dict[str, Any]
    target: str
    format: str
    attempts: int
    cached_from: str | None = Field(description="The job whose result this one repeats.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    queue_seconds: float | None
    run_seconds: float | None
    result: JobResult | None = Field(description="None for a dry run, and past retention.")
    metrics: JobMetrics | None

    @property
    def finished(self) -> bool:
        return self.status not in ACTIVE


class Worker(BaseModel):
    id: str
    name: str
    devices: dict[str, str] = Field(description="The model of its `cpu` and its `cuda` device.")
    formats: list[str]
    threads: int
    versions: dict[str, str]
    sandbox: list[str] = Field(description="What its jobs are cut off from.")
    started_at: datetime
    disk_full: bool = Field(False, description="It then leaves jobs to workers that have room.")
    waiting_for: str | None = Field(None, description="The worker that holds its cores or GPU.")
    job_id: str | None = Field(description="The job it is running, if that is this project's.")
