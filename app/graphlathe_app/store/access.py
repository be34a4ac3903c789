"""Projects, their keys, and the browsers that signed in with those."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import Connection, Engine, delete, insert, select, update
from sqlalchemy.exc import IntegrityError

from graphlathe_app.errors import Conflict, InvalidRequest, NotFound
from graphlathe_app.store.database import Record, new_id, now, upsert
from graphlathe_app.store.tables import keys, projects, sessions, shared_values

DEFAULT_PROJECT = "default"
SESSION_LIFE = timedelta(days=14)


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


def _project_id(connection: Connection, name: str) -> str:
    if found := connection.scalar(select(projects.c.id).where(projects.c.name == name)):
        return found
    raise NotFound(f"No project is called {name!r}; see `graphlathe projects list`.")


def lock_project(connection: Connection, project_id: str) -> None:
    """Makes a project's submissions, uploads and deletions take turns, for the transaction."""
    unchanged = update(projects).values(served_at=projects.c.served_at)
    connection.execute(unchanged.where(projects.c.id == project_id))


def set_quota(engine: Engine, project: str, size: int | None) -> None:
    """None stands for the service's default."""
    with engine.begin() as connection:
        chosen = update(projects).filter_by(id=_project_id(connection, project))
        connection.execute(chosen.values(quota=size))


def create_key(
    engine: Engine, project: str, name: str = "", read_only: bool = False, key: str | None = None
) -> tuple[str, str]:
    """Add a key to the project of that name. Returns its id and the key, which is not stored."""
    key_id, key = new_id()[:12], key or new_key()
    with engine.begin() as connection:
        project_id = _project_id(connection, project)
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


def start_session(engine: Engine, key_id: str) -> str:
    """Returns the token for the browser's cookie, which is not stored."""
    token = secrets.token_urlsafe(32)
    with engine.begin() as connection:
        time = now(connection)
        connection.execute(delete(sessions).where(sessions.c.expires_at < time))
        row = {"digest": digest(token), "key_id": key_id, "expires_at": time + SESSION_LIFE}
        connection.execute(insert(sessions).values(row))
    return token


def end_session(engine: Engine, token: str) -> None:
    with engine.begin() as connection:
        connection.execute(delete(sessions).where(sessions.c.digest == digest(token)))


def service_id(engine: Engine) -> str:
    """Tells this service from others. It is made by whichever API process asks first."""
    row = {"name": "service-id", "value": new_id()}
    with engine.begin() as connection:
        upsert(connection, shared_values, row, {"name": row["name"]})
        stored = select(shared_values.c.value).where(shared_values.c.name == row["name"])
        return connection.execute(stored).scalar_one()
