"""What the back ends that convert for a phone have in common."""

from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.backends.protocol import Backend
from graphlathe.bundles.manifest import Details, Needs
from graphlathe.catalog.runtimes import RUNTIMES
from graphlathe.ir.nodes import all_nodes, module_path
from graphlathe.report import Inventory

_INVENTORY = "inventory.json"


class EdgeBackend(Backend):
    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        found = self.convert_and_count(program, folder, settings)
        (folder / _INVENTORY).write_text(found.model_dump_json(), encoding="utf-8")

    def convert_and_count(
        self, program: ExportedProgram, folder: Path, settings: Details
    ) -> Inventory:
        raise NotImplementedError

    def inventory(self, folder: Path) -> Inventory | None:
        path = folder / _INVENTORY
        return Inventory.model_validate_json(path.read_bytes()) if path.exists() else None

    def needs(self, details: Details, device: torch.device) -> Needs:
        return Needs(packages=list(RUNTIMES[details["runtime"]].modules))


def modules_of(program: ExportedProgram) -> dict[Node, str]:
    calls = (node for node in all_nodes(program.graph_module) if node.op == "call_function")
    return {node: module_path(node) for node in calls}
