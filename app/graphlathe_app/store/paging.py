"""Keyset pagination, newest first: a page costs the same however deep it lies."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Column, Connection, Select, tuple_

from graphlathe_app.store.database import Record

CURSOR_PATTERN = r"^[0-9]{1,17}-[0-9A-Za-z_-]{1,64}$"
_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


def page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    order: tuple[Column[Any], Column[Any]],
    cursor: str | None,
    limit: int,
) -> tuple[Sequence[Record], str | None]:
    """The rows and the next cursor. `order` holds the rows' `created_at` and `id`."""
    if cursor:
        ticks, last_id = cursor.split("-", 1)
        query = query.where(tuple_(*order) < (_EPOCH + int(ticks) * _TICK, last_id))
    query = query.order_by(*(column.desc() for column in order)).limit(limit + 1)
    rows = connection.execute(query).all()
    if len(rows) <= limit:
        return rows, None
    last = rows[limit - 1]
    return rows[:limit], f"{(last.created_at - _EPOCH) // _TICK}-{last.id}"
