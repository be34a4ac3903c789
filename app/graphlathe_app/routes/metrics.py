"""Questions about many jobs."""

import csv
import re
from collections.abc import Iterator
from datetime import datetime
from tempfile import TemporaryFile
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from graphlathe.display.comparison import Comparison, compare
from graphlathe.resources import Label, Page
from graphlathe_app.auth import Caller, CurrentService
from graphlathe_app.error_responses import documented
from graphlathe_app.errors import Conflict, InvalidRequest
from graphlathe_app.service import Service
from graphlathe_app.store import metrics
from graphlathe_app.store.metrics_models import (
    Bucket,
    Grouped,
    HistoryEntry,
    Paged,
    PassEffect,
    PassesQuery,
    SeriesQuery,
    Summary,
)

router = APIRouter(prefix="/v1/metrics", tags=["metrics"])
_OR_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

# Where a formula could start: a cell's first character, and after anything else that some
# spreadsheet splits cells at.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    if isinstance(value, list):
        value = ", ".join(value)
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


def _csv(service: Service, query: metrics.Query, name: str) -> Response:
    """Goes through a file, so that neither memory nor a connection waits on a slow reader."""
    file = TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
    file.write("\N{BYTE ORDER MARK}")  # Excel reads UTF-8 only after it.
    with metrics.reading(service.engine) as connection:
        rows = connection.execution_options(yield_per=1000).execute(query)
        writer, labels = csv.writer(file), rows.keys()
        writer.writerow(label.removeprefix("group__").replace("__", "_") for label in labels)
        writer.writerows(map(_cell, row) for row in rows)
    file.seek(0)

    def chunks() -> Iterator[str]:
        with file:
            yield from iter(lambda: file.read(2**18), "")

    headers = {"Content-Disposition": f'attachment; filename="graphlathe-{name}.csv"'}
    return StreamingResponse(chunks(), media_type="text/csv", headers=headers)


def _answer(
    service: Service, query: metrics.Query, kind: type[BaseModel], asked: Paged, name: str
) -> Any:
    if asked.output == "csv":
        return _csv(service, query, name)
    with metrics.reading(service.engine) as connection:
        return metrics.page(connection, query, kind, asked)


@router.get("/summary", response_model=Summary | Page[Summary], responses=_OR_CSV)
def summary(caller: Caller, service: CurrentService, asked: Annotated[Grouped, Query()]) -> Any:
    """Job counts, speed-up, transposes and times. With `group_by`, a page of them."""
    if asked.cursor and not asked.group_by:
        raise InvalidRequest("cursor: a summary has pages only with `group_by`")
    answer = _answer(service, metrics.summary(caller.project_id, asked), Summary, asked, "summary")
    return answer if asked.group_by or asked.output == "csv" else answer.items[0]


@router.get("/timeseries", response_model=Page[Bucket], responses=_OR_CSV)
def timeseries(
    caller: Caller, service: CurrentService, asked: Annotated[SeriesQuery, Query()]
) -> Any:
    """A summary for each interval in which jobs were submitted, oldest first."""
    query = metrics.timeseries(caller.project_id, asked, service.engine.dialect.name)
    return _answer(service, query, Bucket, asked, "timeseries")


@router.get("/passes", response_model=Page[PassEffect], responses=_OR_CSV)
def passes(caller: Caller, service: CurrentService, asked: Annotated[PassesQuery, Query()]) -> Any:
    """What each pass did in the `latest` matching jobs that succeeded."""
    return _answer(service, metrics.passes(caller.project_id, asked), PassEffect, asked, "passes")


@router.get("/history", response_model=Page[HistoryEntry], responses=_OR_CSV)
def history(caller: Caller, service: CurrentService, asked: Annotated[Paged, Query()]) -> Any:
    """Each job's figures, newest first, beside those of the model's previous like result."""
    if asked.output == "csv":
        return _csv(service, metrics.history(caller.project_id, asked), "history")
    with metrics.reading(service.engine) as connection:
        return metrics.history_page(connection, caller.project_id, asked)


@router.get("/compare", responses=documented(Conflict))
def compare_jobs(
    caller: Caller, service: CurrentService, first: Label, second: Label
) -> Comparison:
    """Two jobs that succeeded, by id, side by side."""
    return compare(*(metrics.report(service, caller.project_id, job) for job in (first, second)))
