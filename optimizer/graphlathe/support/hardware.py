"""What Linux says of this machine and this process."""

import platform
import re
from functools import cache
from pathlib import Path


@cache
def cpu_name() -> str:
    """The CPU's model. Virtual machines often hide it, so the family is given too."""
    name, family, model = (cpu_field(field) for field in ("model name", "cpu family", "model"))
    if not name:
        return platform.processor() or platform.machine()
    return f"{name} (family {family or None}, model {model or None})"


def cpu_field(name: str) -> str:
    return _field("/proc/cpuinfo", name)


def resident_memory(field: str) -> int:
    """`VmRSS` or `VmHWM` in bytes, or 0 where that is not known."""
    return int(_field("/proc/self/status", field).removesuffix("kB") or 0) * 1024


def _field(path: str, name: str) -> str:
    text = Path(path).read_text() if Path(path).exists() else ""
    found = re.search(rf"^(?:{name})\s*:\s*(.+)$", text, re.MULTILINE)
    return found[1] if found else ""
