"""Connects to Postgres or SQLite, and holds the little that differs between them."""

import json
import sqlite3
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

import psycopg
from sqlalchemy import (
    URL,
    Column,
    ColumnElement,
    Connection,
    Engine,
    ExceptionContext,
    Row,
    Table,
    Text,
    any_,
    create_engine,
    event,
    func,
    literal,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import OperationalError

from graphlathe_app.store.tables import Timestamp

Record = Row[*tuple[Any, ...]]

# Postgres ends the transaction of a process that has stopped, which frees its locks. Whoever waits
# for one of those outlasts it, and gives up on any other in good time.
_IDLE_SECONDS, _LOCK_SECONDS = 5, 10
_BOUNDS = "SET {0} idle_in_transaction_session_timeout = '{1}s'; SET {0} lock_timeout = '{2}s'"


def connect(url: str | URL, polling: bool = False) -> Engine:
    """An engine for a plain `postgresql://` or `sqlite:///` URL.

    One for `polling` makes one round trip a read: it opens no transaction and sends no ping first,
    so its caller must try again if a connection turns out to be dead.
    """
    address = make_url(url)
    pool: dict[str, Any] = {"pool_size": 10, "max_overflow": 10, "hide_parameters": True}
    if polling:
        pool |= {"isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None}
    if address.get_backend_name() == "sqlite":
        engine = create_engine(address, connect_args={"timeout": 30}, **pool)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    engine = create_engine(
        address.set(drivername="postgresql+psycopg"),
        pool_pre_ping=not polling,
        connect_args={"connect_timeout": 5, "tcp_user_timeout": 15000},
        **pool,
    )
    event.listen(engine, "connect", _configure_postgres)
    event.listen(engine, "handle_error", _as_passing)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")


def _configure_postgres(connection: psycopg.Connection, _: object) -> None:
    connection.execute(_BOUNDS.format("SESSION", _IDLE_SECONDS, _LOCK_SECONDS))
    connection.commit()


def _as_passing(context: ExceptionContext) -> OperationalError | None:
    """The driver calls it an internal error, but it is a lost connection like any other."""
    error = context.original_exception
    if isinstance(error, psycopg.errors.IdleInTransactionSessionTimeout):
        return OperationalError(context.statement, None, error, connection_invalidated=True)
    return None


def allow_waiting(connection: Connection, idle: int, lock: int = _LOCK_SECONDS) -> None:
    """Longer bounds, in seconds, for a transaction that uses the artifact store as it goes."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_BOUNDS.format("LOCAL", idle, lock))


def is_full(error: BaseException) -> bool:
    """Whether a statement failed because the database's disk is full."""
    cause = getattr(error, "orig", None)
    code = getattr(cause, "sqlite_errorcode", None)
    return code == sqlite3.SQLITE_FULL or isinstance(cause, psycopg.errors.DiskFull)


def new_id() -> str:
    return uuid4().hex


def now(connection: Connection) -> datetime:
    """The database's clock, so that leases hold between hosts whose clocks differ."""
    if connection.dialect.name == "sqlite":
        return datetime.now(UTC)
    return connection.execute(select(func.clock_timestamp(type_=Timestamp))).scalar_one()


def in_future(connection: Connection, column: Column[datetime]) -> ColumnElement[bool]:
    """`column > now(connection)`, without the extra round trip."""
    return column > (now(connection) if connection.dialect.name == "sqlite" else func.now())


def among(connection: Connection, column: Column[str], values: list[str]) -> ColumnElement[bool]:
    """`column IN values`, as one parameter however many they are."""
    if connection.dialect.name == "sqlite":
        return column.in_(select(func.json_each(json.dumps(values)).table_valued("value")))
    return column == any_(literal(values, postgresql.ARRAY(Text)))


def upsert(
    connection: Connection, table: Table, row: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    """Insert `row`, or apply `changes` to the one with its primary key. Either way it is locked."""
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    insert = dialect.insert(table).values(row)
    connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes))
