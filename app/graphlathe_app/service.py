"""The connections that one process of the service holds."""

from dataclasses import dataclass

from sqlalchemy import Engine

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
            # It holds the secret that signs cookies, and others may be able to read the folder.
            (settings.data_dir / "graphlathe.db").touch(0o600)
        return cls(settings, database.connect(settings.database), Artifacts(settings.storage))
