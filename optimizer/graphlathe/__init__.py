"""Optimize `torch.export` programs, and check and time the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphlathe.errors import (
    GraphlatheError,
    InvalidOptions,
    InvalidProgram,
    LimitExceeded,
    ServiceError,
    Unsupported,
    VerificationFailed,
)
from graphlathe.options import Options
from graphlathe.report import Report

if TYPE_CHECKING:
    from graphlathe.backends.loading import load
    from graphlathe.client import Client
    from graphlathe.jobs.engine import Result, optimize

__version__ = "0.3.0"
__all__ = [
    "Client",
    "GraphlatheError",
    "InvalidOptions",
    "InvalidProgram",
    "LimitExceeded",
    "Options",
    "Report",
    "Result",
    "ServiceError",
    "Unsupported",
    "VerificationFailed",
    "load",
    "optimize",
]

# Loaded on first use, so that the API, the client and `--help` never import torch.
_HOMES = {
    "Client": "client",
    "Result": "jobs.engine",
    "optimize": "jobs.engine",
    "load": "backends.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphlathe' has no attribute {name!r}")
    return getattr(import_module(f"graphlathe.{_HOMES[name]}"), name)
