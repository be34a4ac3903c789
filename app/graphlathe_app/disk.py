"""Keeps uploads and jobs from filling a disk, so that the database can always record why."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

from graphlathe_app.errors import StorageFull

_MOST_RESERVED = 256 * 2**20
_MOST_SPARE = 16 * 2**20
_SIGNS = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "file write failed")  # torch.save's


def room(folder: Path) -> int:
    """The bytes that may still be written there: what is free, less a reserve. Can be negative."""
    total, _, free = shutil.disk_usage(folder)
    return free - _reserve(total)


def require_room(folder: Path, size: int, whose: str = "service's") -> None:
    if size > room(folder):
        raise StorageFull(f"The {whose} disk is full. Nothing was stored.")


def ran_out(error: BaseException | None) -> bool:
    """Whether a full disk caused it. Native libraries and compilers tell that only in words."""
    if error is None:
        return False
    said = any(words in str(error) for words in _SIGNS)
    return said or ran_out(error.__cause__ or error.__context__)


def tend_spare(spare: Path) -> None:
    """Hold some room in a file, and give it up if another program uses up the reserve too."""
    total, _, free = shutil.disk_usage(spare.parent)
    size = min(_MOST_SPARE, _reserve(total) // 2)
    if free < size // 4:
        spare.unlink(missing_ok=True)
    elif free > _reserve(total) + size and not spare.exists():
        with suppress(OSError):
            spare.write_bytes(os.urandom(size))  # A file system could compress zeros away.


def _reserve(total: int) -> int:
    return min(_MOST_RESERVED, total // 20)
