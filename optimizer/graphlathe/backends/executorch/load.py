"""Runs a .pte file."""

import threading
from pathlib import Path
from typing import Any

from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import FlatCall
from graphlathe.bundles.single_file import MODEL
from graphlathe.errors import InvalidOptions


def start(folder: Path, details: Details) -> FlatCall:
    from executorch.runtime import Runtime

    if details.get("threads"):
        raise InvalidOptions("ExecuTorch has one pool of threads for the whole process.")
    program = Runtime.get().load_program((folder / MODEL).read_bytes())
    turn = threading.Lock()

    def call(inputs: list[Any]) -> Any:
        with turn:
            return program.load_method("forward").execute(inputs)

    program.load_method("forward")
    return call
