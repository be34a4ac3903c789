"""What Linux says of this machine and this process."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

_MEMORY_LIMITS = [
    Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
]


@cache
def cpu_name() -> str:
    """The CPU's model. Virtual machines often hide it, so the family is given too."""
    name, family, model = (cpu_field(field) for field in ("model name", "cpu family", "model"))
    if not name:
        return platform.processor() or platform.machine()
    return f"{name} (family {family or None}, model {model or None})"


def cpu_field(name: str) -> str:
    return _field("/proc/cpuinfo", name)


def total_memory() -> int:
    """The host's memory in bytes, or the container's if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return total


def resident_memory(field: str) -> int:
    """`VmRSS` or `VmHWM` in bytes, or 0 where that is not known."""
    return int(_field("/proc/self/status", field).removesuffix("kB") or 0) * 1024


def seconds_without_a_core() -> float:
    """How long this process's threads have been ready to run while their cores were taken."""
    waited = 0
    with suppress(OSError):
        for thread in os.scandir("/proc/self/task"):
            with suppress(OSError), open(f"{thread.path}/schedstat", "rb", 0) as times:  # noqa: PTH123
                waited += int(times.read(64).split()[1])
    return waited / 1e9


def _field(path: str, name: str) -> str:
    text = Path(path).read_text() if Path(path).exists() else ""
    found = re.search(rf"^(?:{name})\s*:\s*(.+)$", text, re.MULTILINE)
    return found[1] if found else ""
