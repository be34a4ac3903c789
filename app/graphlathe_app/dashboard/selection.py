"""The filter bar: what a page's address asks for, and what there is to choose from."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, get_args

from fastapi import Depends, Request

from graphlathe.catalog.runtimes import formats
from graphlathe.options import Target
from graphlathe.resources import Status
from graphlathe_app.auth import Caller, CurrentService
from graphlathe_app.store import activity, metrics
from graphlathe_app.store.metrics_models import Filters

_PERIODS = {"1": "Last 24 hours", "7": "Last 7 days", "30": "Last 30 days", "365": "Last year"}


@dataclass
class Selection:
    given: dict[str, str]  # As in the page's address, for links to other pages.
    filters: dict[str, Any]  # As the metrics queries take it.
    choices: dict[str, Any]  # For filters that are picked from a list.
    suggestions: dict[str, list[str]]  # For those that are typed.
    state: str  # Of the project's jobs, before the page read any.
    periods = _PERIODS


def _selection(request: Request, caller: Caller, service: CurrentService) -> Selection:
    query = request.query_params
    filters = {name: query[name] for name in Filters.model_fields if query.get(name, "").strip()}
    given = dict(filters)
    if (days := query.get("days", "")) in _PERIODS:
        given = {name: text for name, text in filters.items() if name != "since"} | {"days": days}
        filters["since"] = (datetime.now(UTC) - timedelta(days=int(days))).isoformat()
    with service.engine.connect() as connection:
        state = activity.state(connection, caller.project_id)
        names = ("model", "tag", "hardware")
        known = {name: metrics.known(connection, caller.project_id, name) for name in names}
    for name in names:  # Spaces that were typed around a name go, unless the name has them.
        if name in given and given[name] not in known[name]:
            given[name] = filters[name] = given[name].strip()
    choices = {"target": get_args(Target), "format": formats(), "status": get_args(Status)}
    return Selection(given, filters, choices | {"hardware": known.pop("hardware")}, known, state)


Selected = Annotated[Selection, Depends(_selection)]
