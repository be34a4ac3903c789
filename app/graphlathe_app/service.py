"""The connections that one process of the service holds."""

from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Engine, event

from graphlathe_app import disk
from graphlathe_app.settings import Settings
from graphlathe_app.store import database
from graphlathe_app.store.artifacts import Artifacts


@dataclass(frozen=True)
class Service:
    settings: Settings
    engine: Engine
    artifacts: Artifacts

    @classmethod
    def open(cls, settings: Settings) -> "Service":
        settings.folder()
        if not settings.database_url:
            # Others may be able to read the folder.
            (settings.data_dir / "graphlathe.db").touch(0o600)
        engine = database.connect(settings.database)
        if engine.dialect.name == "sqlite":
            spare = Path(f"{engine.url.database}.spare")
            event.listen(engine, "begin", lambda _: disk.tend_spare(spare))
        return cls(settings, engine, Artifacts(settings.storage, settings.stall_seconds))
