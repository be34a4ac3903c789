"""All that passes between a worker and a job's subprocess."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from graphlathe.limits import Limits


class Assignment(BaseModel):
    folder: Path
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
