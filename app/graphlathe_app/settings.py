"""What the operator of the service can set, as `GRAPHLATHE_*` environment variables."""

import logging
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dotenv import dotenv_values, load_dotenv
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from graphlathe.errors import GraphlatheError
from graphlathe.limits import Limits
from graphlathe.support.wording import mistakes

log = logging.getLogger(__name__)
_PREFIX = "GRAPHLATHE_"
_READ_ELSEWHERE = ("ENV_FILE", "SERVER", "CACHE_DIR")  # By `load`, the client and the library.

CommaList = Annotated[
    list[str],
    NoDecode,
    BeforeValidator(
        lambda given: (
            [part.strip() for part in given.split(",") if part.strip()]
            if isinstance(given, str)
            else given
        )
    ),
]


def _plain_path(path: str) -> str:
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", path, re.ASCII):
        raise ValueError("it must be a path such as /graphlathe")
    return path.rstrip("/")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
    )

    data_dir: Path = Path("~/.local/share/graphlathe")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    storage_url: str | None = None
    api_key: SecretStr | None = None
    metrics_token: SecretStr | None = None
    secure_cookies: bool = False
    root_path: Annotated[str, AfterValidator(_plain_path)] = ""
    log_format: Literal["json", "text"] | None = None

    max_upload_size: ByteSize = ByteSize(16 * 2**30)
    project_quota: ByteSize = ByteSize(10 * 2**40)
    max_open_uploads: PositiveInt = 100
    max_queued_jobs: PositiveInt = 1000
    requests_per_second: PositiveFloat = 1000
    stall_seconds: float = Field(60, gt=0, le=86400)
    limits: Limits = Limits()
    retention_days: PositiveFloat | None = Field(None, le=36500)

    job_seconds: PositiveFloat = 7200
    job_memory: ByteSize | None = None
    job_disk: ByteSize = ByteSize(256 * 2**30)
    max_attempts: PositiveInt = 3
    lease_seconds: PositiveFloat = 30
    shutdown_seconds: float = Field(20, ge=0)
    custom_ops: CommaList = []
    sandbox: Literal["auto", "required", "off"] = "auto"
    sandbox_read_paths: CommaList = []
    lock_dir: Path = Path(tempfile.gettempdir(), "graphlathe-locks")

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Read the environment. An error names the variable, never its value."""
        if file := env_file():
            if not file.is_file():
                raise GraphlatheError(f"GRAPHLATHE_ENV_FILE names {file}, which is not a file.")
            load_dotenv(file)
        for name in _unknown(os.environ):
            if close := get_close_matches(name, _known(), 1, cutoff=0.8):
                message = f"{_PREFIX}{name} is not a setting; did you mean {_PREFIX}{close[0]}?"
                raise GraphlatheError(message)
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            raise GraphlatheError(mistakes(error, _variable)) from None
        except SettingsError:
            raise GraphlatheError('GRAPHLATHE_LIMITS must be JSON, such as {"nodes": 9}') from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.data_dir = self.data_dir.expanduser().resolve()
        if self.broker_url and not self.database_url:
            raise ValueError("GRAPHLATHE_BROKER_URL needs GRAPHLATHE_DATABASE_URL as well")
        for name, schemes in (
            ("database_url", ("postgresql://", "postgres://", "sqlite:///")),
            ("broker_url", ("redis://", "rediss://")),
            ("storage_url", ("file:///", "s3://")),
        ):
            url = getattr(self, name)
            url = url.get_secret_value() if isinstance(url, SecretStr) else url
            if url and not url.startswith(schemes):
                raise ValueError(
                    f"GRAPHLATHE_{name.upper()} must start with {' or '.join(schemes)}"
                )
        try:
            make_url(self.database)
        except (ArgumentError, ValueError):
            raise ValueError("GRAPHLATHE_DATABASE_URL is not a valid URL") from None
        return self

    @property
    def database(self) -> str:
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.data_dir / 'graphlathe.db'}"

    @property
    def storage(self) -> str:
        return self.storage_url or (self.data_dir / "artifacts").as_uri()

    def folder(self, name: str = "") -> Path:
        """A folder under the data folder that only this user can enter, made on first use."""
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.data_dir / name).mkdir(mode=0o700, exist_ok=True)
        return self.data_dir / name


def env_file() -> Path | None:
    name = os.environ.get("GRAPHLATHE_ENV_FILE")
    return Path(name).expanduser() if name else None


def warn_of_ignored() -> None:
    """Not errors, since Kubernetes makes such names, and a `.env` may be meant for Compose."""
    for name in _unknown(os.environ):
        log.warning("%s%s is not a setting, so it is ignored", _PREFIX, name)
    if env_file() or not os.access(".env", os.R_OK):
        return
    given = dotenv_values(".env", encoding="latin-1")
    if unread := [n for n in given if n.startswith(_PREFIX) and given[n] and n not in os.environ]:
        log.warning(
            "This folder's .env sets %s, but is read only with GRAPHLATHE_ENV_FILE=.env",
            ", ".join(unread),
        )


def _known() -> list[str]:
    fields = [*Settings.model_fields, *(f"limits__{name}" for name in Limits.model_fields)]
    return [*map(str.upper, fields), *_READ_ELSEWHERE]


def _unknown(variables: Iterable[str]) -> list[str]:
    """Without their prefix."""
    ours = {name for name in map(str.upper, variables) if name.startswith(_PREFIX)}
    return sorted({name.removeprefix(_PREFIX) for name in ours} - {*_known()})


def _variable(place: Sequence[object]) -> str:
    return f"GRAPHLATHE_{'__'.join(map(str, place)).upper()}" if place else ""
