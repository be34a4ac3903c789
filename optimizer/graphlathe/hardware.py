"""Names the machine that timings belong to."""

import platform
import re
from functools import cache
from pathlib import Path


@cache
def cpu_name() -> str:
    """The CPU's model. Virtual machines often hide it, so the family is given too."""
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )
