"""What a job asks of a back end. `graphlathe.catalog.runtimes` lists those that there are."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

import torch
from torch.export import ExportedProgram

from graphlathe.backends.trust import TABLE, Table, read_table
from graphlathe.bundles.manifest import Details, Needs
from graphlathe.bundles.runners import FlatCall
from graphlathe.catalog.runtimes import Runtime
from graphlathe.ir.graph import Graph
from graphlathe.options import Target
from graphlathe.report import Breakdown, Inventory
from graphlathe.rewriting.context import Integers, Traits


class Variant(NamedTuple):
    """Other settings for `convert`."""

    label: str
    settings: Details
    # It is tried before other forms of our graph.
    promising: bool = False


class Backend(Protocol):
    def traits(self, target: Target) -> Traits:
        """What it wants of our graph."""
        return Traits()

    def integers(self) -> Integers:
        """What it wants of the quantizer."""
        return Integers()

    def operators(self) -> Table | None:
        """What it is trusted with, by the table beside its class. None if it is PyTorch's own."""
        path = Path(inspect.getfile(type(self))).with_name(TABLE)
        return read_table(path) if path.exists() else None

    def prepare(self) -> None:
        """Load what every conversion needs."""
        return

    def first_settings(self, tuning_seconds: float) -> Details:
        """For `convert`, on our graph. With `autotune`, it has the machine to itself."""
        return {}

    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        """Write the files for a program of flat tensors.

        `settings` hold its `precision`, and its `writes` as the signature gives them.
        """

    @staticmethod
    def start(folder: Path, details: Details) -> FlatCall:
        """The flat function in `folder`. It lives apart, so that loading needs no building code."""

    def ways_to_run(self, device: str, precision: str) -> list[Details]:
        """For each candidate that the files make, what its details add; `label` names it."""
        return [{}]

    def variants(self, graph: Graph, device: str, alone: bool) -> Iterable[Variant]:
        """Further builds worth a try. It is `alone` if no other format is in the race."""
        return ()

    def breakdown(self, folder: Path, inputs: list[Any]) -> Breakdown | None:
        """Where the time of a call on these flat inputs goes, if it can tell."""
        return None

    def inventory(self, folder: Path) -> Inventory | None:
        """What is in a file for a phone, if one was written."""
        return None

    def needs(self, details: Details, device: torch.device) -> Needs:
        return Needs(device="cuda" if device.type == "cuda" else "cpu")

    def usage(self, details: Details) -> str:
        """How to run the files without Graphlathe."""


def backend_of(runtime: Runtime | str) -> Backend:
    """From a row of the table, or from its `backend`."""
    kind: type[Backend] = resolve_name(runtime if isinstance(runtime, str) else runtime.backend)
    return kind()
