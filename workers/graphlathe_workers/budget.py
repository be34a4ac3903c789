"""The time, memory and disk that one attempt may use."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import ByteSize

from graphlathe.errors import LimitExceeded
from graphlathe.support.hardware import total_memory
from graphlathe_app import disk
from graphlathe_app.settings import Settings
from graphlathe_workers.launcher import Failure, disk_full


class Budget:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self._memory = ByteSize(settings.job_memory or total_memory() * 4 // 5)
        self._started = self._measured = time.monotonic()

    def enforce(self, pid: int) -> None:
        if time.monotonic() > self._started + self._settings.job_seconds:
            limit = f"{self._settings.job_seconds:g} seconds (GRAPHLATHE_JOB_SECONDS)"
            raise Failure("timeout", f"The job ran past its limit of {limit}.")
        if _uses_more(pid, self._memory):
            limit = f"{self._memory.human_readable()} (GRAPHLATHE_JOB_MEMORY)"
            raise Failure("out_of_memory", f"The job went past its memory limit of {limit}.")
        if disk.room(self._folder) < 0:
            raise disk_full()
        if time.monotonic() > self._measured + 1:  # The walk shares the cores that are being timed.
            self._measured = time.monotonic()
            if _bytes_in(self._folder) > self._settings.job_disk:
                limit = f"{self._settings.job_disk.human_readable()} (GRAPHLATHE_JOB_DISK)"
                raise Failure(LimitExceeded.code, f"The job went past its disk limit of {limit}.")


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += 512 * Path(parent, name).lstat().st_blocks
    return total


def _uses_more(pid: int, limit: int) -> bool:
    """Whether the process and its descendants hold more than `limit` bytes of memory."""
    sizes = {}
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        for process in (leader, *leader.children(recursive=True)):
            with suppress(psutil.Error):
                sizes[process] = process.memory_info().rss
    if sum(sizes.values()) > limit:
        # Forks share pages. Counting each page once is slow, so it is done only now.
        for process in sizes:
            with suppress(psutil.Error, AttributeError):
                sizes[process] = process.memory_full_info().pss
    return sum(sizes.values()) > limit
