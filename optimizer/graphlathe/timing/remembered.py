"""Choices that timing has made on this machine, kept from one job to the next."""

import hashlib
import logging
import os
from pathlib import Path

import torch

from graphlathe import __version__
from graphlathe.errors import InvalidOptions
from graphlathe.support.files import replacing
from graphlathe.support.hardware import cpu_name

log = logging.getLogger("graphlathe")


def hardware(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else cpu_name()


class Remembered:
    """A question is anything whose `repr` says all that the choice depends on."""

    def __init__(self, device: str) -> None:
        home = os.environ.get("GRAPHLATHE_CACHE_DIR") or Path.home() / ".cache" / "graphlathe"
        self._folder = Path(home) / "tuning"
        self._machine = (hardware(device), torch.get_num_threads(), torch.__version__, __version__)
        self._chosen: dict[Path, str] = {}

    def _path(self, question: object) -> Path:
        return self._folder / hashlib.sha256(repr((self._machine, question)).encode()).hexdigest()

    def get(self, question: object) -> str | None:
        if (path := self._path(question)) not in self._chosen and os.access(path, os.R_OK):
            self._chosen[path] = path.read_text(errors="replace")
        return self._chosen.get(path)

    def put(self, question: object, choice: str) -> None:
        self._chosen[path := self._path(question)] = choice
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_text(choice)
        except (OSError, InvalidOptions) as error:
            log.debug("the tuning cache cannot be written: %s", error)
