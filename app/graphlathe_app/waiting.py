"""Long polls. However many are waiting, they share one query a tick and hold no thread."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from sqlalchemy import Engine, select
from sqlalchemy.exc import SQLAlchemyError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from graphlathe.resources import ACTIVE
from graphlathe_app.store.database import among
from graphlathe_app.store.tables import jobs

_TICK = 0.1


class Waiters:
    def __init__(self, engine: Engine) -> None:
        self.closing = False  # Set at shutdown, which then need not wait for the polls.
        self._engine = engine
        self._events: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._watcher: asyncio.Task[None] | None = None

    async def until_finished(self, job_id: str, seconds: float, request: Request) -> None:
        event = asyncio.Event()

        async def notice_hang_up() -> None:
            try:
                while (await request.receive())["type"] != "http.disconnect":
                    pass
            finally:
                event.set()

        listening = asyncio.create_task(notice_hang_up())
        self._events[job_id].add(event)
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), seconds)
        finally:
            listening.cancel()
            self._events[job_id].discard(event)
            if not self._events[job_id]:
                del self._events[job_id]

    async def _watch(self) -> None:
        while self._events:
            await asyncio.sleep(_TICK)
            watched = set(self._events)
            with suppress(SQLAlchemyError):  # The next tick asks again.
                active = set() if self.closing else await run_in_threadpool(self._active, watched)
                for job_id in watched - active:
                    for event in self._events.get(job_id, ()):
                        event.set()

    def _active(self, ids: set[str]) -> set[str]:
        with self._engine.connect() as connection:
            query = select(jobs.c.id).where(among(connection, jobs.c.id, [*ids]))
            return set(connection.scalars(query.where(jobs.c.status.in_(ACTIVE))))
