"""Projects and their keys."""

import hashlib
import re
import secrets
from collections.abc import Sequence

from sqlalchemy import Engine, insert, select, update
from sqlalchemy.exc import IntegrityError

from graphlathe_app.errors import Conflict, InvalidRequest, NotFound
from graphlathe_app.store.database import Record, new_id, now, upsert
from graphlathe_app.store.tables import keys, projects, shared_values

DEFAULT_PROJECT = "default"


def digest(key: str) -> str:
    """Keys are 256 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def new_key() -> str:
    return f"glk_{secrets.token_urlsafe(32)}"


def create_project(engine: Engine, name: str) -> str:
    """Returns the project's id."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InvalidRequest("A project's name is 1 to 64 letters, digits, '.', '_' or '-'.")
    project_id = new_id()
    try:
        with engine.begin() as connection:
            row = {"id": project_id, "name": name, "created_at": now(connection)}
            connection.execute(insert(projects).values(row))
    except IntegrityError:
        raise Conflict(f"A project called {name!r} already exists.") from None
    return project_id


def list_projects(engine: Engine) -> Sequence[Record]:
    with engine.connect() as connection:
        return connection.execute(select(projects).order_by(projects.c.name)).all()


def create_key(
    engine: Engine, project: str, name: str = "", read_only: bool = False, key: str | None = None
) -> tuple[str, str]:
    """Add a key to the project of that name. Returns its id and the key, which is not stored."""
    key_id, key = new_id()[:12], key or new_key()
    with engine.begin() as connection:
        project_id = connection.scalar(select(projects.c.id).where(projects.c.name == project))
        if project_id is None:
            raise NotFound(f"No project is called {project!r}; see `graphlathe projects list`.")
        row = {"id": key_id, "project_id": project_id, "name": name, "digest": digest(key)}
        try:
            connection.execute(
                insert(keys).values(**row, read_only=read_only, created_at=now(connection))
            )
        except IntegrityError:
            raise Conflict("That key already exists.") from None
    return key_id, key


def list_keys(engine: Engine) -> Sequence[Record]:
    query = select(keys, projects.c.name.label("project")).join(projects)
    with engine.connect() as connection:
        return connection.execute(query.order_by(projects.c.name, keys.c.created_at)).all()


def revoke_key(engine: Engine, key_id: str) -> None:
    with engine.begin() as connection:
        revoked_at = connection.scalar(select(keys.c.revoked_at).where(keys.c.id == key_id))
        change = update(keys).values(revoked_at=revoked_at or now(connection))
        if not connection.execute(change.where(keys.c.id == key_id)).rowcount:
            raise NotFound("No key has that id; see `graphlathe keys list`.")


def session_secret(engine: Engine) -> str:
    """The secret that signs cookies, made by whichever API process asks first."""
    row = {"name": "session-secret", "value": secrets.token_urlsafe(32)}
    with engine.begin() as connection:
        upsert(connection, shared_values, row, {"name": row["name"]})
        stored = select(shared_values.c.value).where(shared_values.c.name == row["name"])
        return connection.execute(stored).scalar_one()
