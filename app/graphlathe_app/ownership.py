"""Files and folders that tell whether the process that made them still lives.

It holds a lock on each, which the kernel drops when the process dies, however that happens.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def owned(path: Path, make: Callable[[Path], object]) -> Iterator[None]:
    """Make `path` and hold it. It has a hidden name until then, so it never looks orphaned."""
    draft = path.with_name(f".{path.name}.draft")
    make(draft)
    descriptor = os.open(draft, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        draft.rename(path)
        yield
    finally:
        os.close(descriptor)


def orphaned(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True
