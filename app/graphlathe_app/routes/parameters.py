"""Query parameters that several routes share."""

from typing import Annotated

from fastapi import Query

from graphlathe_app.store.paging import CURSOR_PATTERN

Cursor = Annotated[
    str | None, Query(pattern=CURSOR_PATTERN, description="The `next` of the page before.")
]
Limit = Annotated[int, Query(ge=1, le=500)]
