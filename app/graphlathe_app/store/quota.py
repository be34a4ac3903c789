"""How much a project may store."""

from pydantic import ByteSize
from sqlalchemy import Connection, func, select

from graphlathe_app.errors import OverQuota
from graphlathe_app.settings import Settings
from graphlathe_app.store.tables import blobs, projects


def standing(connection: Connection, settings: Settings, project_id: str) -> tuple[int, int]:
    """The bytes of the project's uploads, results and reports, and its quota."""
    stored = select(func.sum(blobs.c.size)).where(blobs.c.project_id == project_id)
    query = select(stored.scalar_subquery(), projects.c.quota).where(projects.c.id == project_id)
    used, quota = connection.execute(query).one()
    return int(used or 0), settings.project_quota if quota is None else quota


def require(size: int, quota: int) -> None:
    if size > quota:
        raise OverQuota(
            f"This would take the project past its storage quota of "
            f"{ByteSize(quota).human_readable()} (GRAPHLATHE_PROJECT_QUOTA). "
            "Delete programs, jobs or unfinished uploads."
        )
