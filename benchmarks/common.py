"""What every benchmark does first, and how it prints."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version

from graphlathe.support.hardware import cpu_name


def print_header() -> None:
    """Name the machine, and point every tuning cache at an empty folder."""
    folder = tempfile.mkdtemp(prefix="graphlathe-bench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["GRAPHLATHE_CACHE_DIR"] = f"{folder}/graphlathe"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    print(f"{cpu_name()}, {os.cpu_count()} cores, torch {version('torch')}, cold caches\n")


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_columns(names: Sequence[str]) -> None:
    print_row(names)
    print("|" + "---|" * len(names))
