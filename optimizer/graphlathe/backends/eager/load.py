"""Runs a .pt2 file in stock PyTorch."""

from pathlib import Path
from typing import Any

from graphlathe.archive.reader import read
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import FlatCall
from graphlathe.limits import ROOMY

MODEL = "model.pt2"


def start(folder: Path, details: Details) -> FlatCall:
    program = read(folder / MODEL, limits=ROOMY, custom_ops=details.get("custom_ops", ())).program
    module = program.module()

    def call(leaves: list[Any]) -> Any:
        args, kwargs = program.call_spec.in_spec.unflatten(leaves)
        return module(*args, **kwargs)

    return call
