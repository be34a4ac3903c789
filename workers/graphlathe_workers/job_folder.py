"""All that passes between a worker and a job's subprocess."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from graphlathe.limits import Limits

# Exit statuses of a job. In the second case, its worker stopped renewing its turn on the cores.
DISK_FULL, TURN_LOST = 74, 75


def unexpired(ticket: Path) -> bool:
    with suppress(FileNotFoundError):
        return ticket.stat().st_mtime > time.time()
    return False


class Assignment(BaseModel):
    folder: Path
    ticket: Path
    cache: Path
    options: dict[str, Any]
    limits: Limits
    custom_ops: list[str]
    gpu: bool
    confine: bool
    readable: list[Path]
    hidden: list[Path]


@dataclass(frozen=True)
class JobFolder:
    """The subprocess can write only under `work`, and to the two files that it is handed open."""

    root: Path

    @property
    def program(self) -> Path:
        return self.root / "program.pt2"

    @property
    def inputs(self) -> Path:
        return self.root / "inputs.pt"

    @property
    def calibration(self) -> Path:
        return self.root / "calibration.pt"

    def given(self) -> dict[str, Any]:
        """The arguments of `optimize` for the files, besides the program, that the job has."""
        return {path.stem: path.name for path in (self.inputs, self.calibration) if path.exists()}

    @property
    def log(self) -> Path:
        return self.root / "log"

    @property
    def progress(self) -> Path:
        return self.root / "progress"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def result(self) -> Path:
        return self.work / "result.pt2"

    @property
    def report(self) -> Path:
        return self.work / "report.json"

    @property
    def problem(self) -> Path:
        return self.work / "problem.json"


def remove(folder: Path) -> None:
    """Unlike `rmtree` alone, this also removes what a job made read-only."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
