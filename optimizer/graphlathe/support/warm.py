"""Keeps a fork server for a while after its use: its imports cost more than a small conversion."""

import atexit
import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from graphlathe.support.forks import ForkServer

log = logging.getLogger("graphlathe")

_IDLE_SECONDS = 60
# Libraries read these as they load, so a server cannot serve a task that has other values.
_READ_ONCE = ("AOT", "CC", "CXX", "CUDA", "LD_", "OMP", "PATH", "PYTHON", "TMP", "TORCH", "TRITON")


class _Kept:
    def __init__(self, module: str, env: Mapping[str, str]) -> None:
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.server = ForkServer([module], env, stderr=self.output)
        self.idle: threading.Timer | None = None

    def log_output(self) -> None:
        self.output.seek(max(0, self.output.tell() - 20_000))
        log.debug("%s", self.output.read().decode(errors="replace"))
        self.output.truncate(self.output.seek(0))


# By process too: a fork of ours must leave its parent's servers alone.
_kept: dict[tuple[object, ...], _Kept] = {}


@contextmanager
def warm_server(module: str, env: Mapping[str, str]) -> Iterator[ForkServer]:
    """A server for this caller alone. Its tasks must bring the rest of `env` themselves."""
    fixed = sorted(item for item in env.items() if item[0].startswith(_READ_ONCE))
    key = os.getpid(), module, *fixed
    kept = _kept.pop(key, None)
    _end_all()
    if kept and kept.idle:
        kept.idle.cancel()
    if not kept or not kept.server.alive:
        kept = _Kept(module, env)
    try:
        yield kept.server
    except BaseException:
        kept.server.close()
        raise
    finally:
        kept.log_output()
    kept.idle = threading.Timer(_IDLE_SECONDS, _end, [key])
    kept.idle.daemon = True
    kept.idle.start()
    if _kept.setdefault(key, kept) is not kept:  # Another thread was first.
        kept.server.close()


def _end(key: tuple[object, ...]) -> None:
    if key[0] == os.getpid() and (kept := _kept.pop(key, None)):
        kept.server.close(at_once=True)
        kept.output.close()


@atexit.register
def _end_all() -> None:
    for key in list(_kept):
        _end(key)
