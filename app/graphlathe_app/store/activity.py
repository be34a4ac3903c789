"""What a project's jobs are doing now, whatever a page's filters say."""

from typing import Any

from sqlalchemy import Connection, and_, func, select

from graphlathe.resources import ACTIVE
from graphlathe_app.store import fleet
from graphlathe_app.store.tables import jobs


def _active(project_id: str) -> Any:
    return and_(jobs.c.project_id == project_id, jobs.c.status.in_(ACTIVE))


def present(connection: Connection, project_id: str) -> dict[str, Any]:
    """The front of the queue, its length and the workers."""
    front = (
        select(jobs).where(_active(project_id)).order_by(jobs.c.status.desc(), jobs.c.created_at)
    )
    return {
        "queue": connection.execute(front.limit(6)).all(),
        "queue_length": connection.scalar(select(func.count()).where(_active(project_id))),
        "workers": fleet.live(connection),
    }


def state(connection: Connection, project_id: str) -> str:
    """Changes when a job is submitted, starts or ends, so an open page knows when to read again."""
    newest = select(jobs.c.id).filter_by(project_id=project_id).order_by(jobs.c.created_at.desc())
    counts = (func.count().filter(jobs.c.status == status) for status in ACTIVE)
    query = select(newest.limit(1).correlate(None).scalar_subquery(), *counts)
    return "-".join(map(str, connection.execute(query.where(_active(project_id))).one()))
