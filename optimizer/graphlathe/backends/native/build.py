"""The back end: our own kernels, compiled by LLVM for the whole model."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.archive.writer import write
from graphlathe.backends.native import c_files
from graphlathe.backends.native.breakdown import breakdown
from graphlathe.backends.native.code.targets import InstructionSet, of_this_cpu
from graphlathe.backends.native.compiling import compile_all
from graphlathe.backends.native.contents import (
    CODE,
    CONTENTS,
    EXAMPLE,
    HEADER,
    PLAN,
    WEIGHTS,
    Contents,
)
from graphlathe.backends.native.dividing import divide
from graphlathe.backends.native.listing import listing
from graphlathe.backends.native.load import start
from graphlathe.backends.native.tuning import tuned_choices
from graphlathe.backends.protocol import Backend
from graphlathe.backends.trust import Table, Trust
from graphlathe.bundles.machine import this_platform
from graphlathe.bundles.manifest import Details, Needs
from graphlathe.options import Target
from graphlathe.report import Breakdown
from graphlathe.rewriting.context import Integers, Traits
from graphlathe.support.collector import collector_paused


class _Everything(Table):
    """An operator has a kernel that is tested against PyTorch, or else runs in PyTorch."""

    divides_exactly = survives_any_index = True

    def trust(self, node: Node) -> Trust:
        return Trust.AGREES


class Native(Backend):
    start = staticmethod(start)

    def traits(self, target: Target) -> Traits:
        return Traits(lowers_precision=True, bare_norms=True, own_kernels=True)

    def integers(self) -> Integers:
        isa = of_this_cpu(integers=True)
        narrow = isa.machine == "x86_64" and not isa.dots
        span, faster = (4, 8) if narrow else (None, None)
        return Integers(span, faster, scales_rows=True, own_kernels=True)

    def operators(self) -> Table:
        return _Everything({})

    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        write_files(program, folder, _instructions(settings), settings)

    def ways_to_run(self, device: str, precision: str) -> list[Details]:
        return [{"precision": precision} if precision == "bf16" else {}]

    def first_settings(self, tuning_seconds: float) -> Details:
        return {"autotune": tuning_seconds} if tuning_seconds > 0 else {}

    def breakdown(self, folder: Path, inputs: list[Any]) -> Breakdown:
        return breakdown(folder, inputs, of_this_cpu())

    def needs(self, details: Details, device: torch.device) -> Needs:
        flags = _instructions(details).flags
        return Needs(platform=this_platform(), cpu_features=list(flags))

    def usage(self, details: Details) -> str:
        build = f"cc {EXAMPLE} {CODE} -lm -lpthread"
        return f"# {HEADER} says how to call it from C.\n# {build} && ./a.out\n"


def _instructions(details: Details) -> InstructionSet:
    return of_this_cpu(details.get("integers", False), details.get("precision") == "bf16")


def write_files(
    program: ExportedProgram, folder: Path, isa: InstructionSet, settings: Details
) -> None:
    with torch.no_grad(), collector_paused():
        division = divide(program, isa, settings.get("custom_ops", []), settings.get("writes", []))
        seconds = settings.get("autotune", 0)
        choices = tuned_choices(division.portions, isa, seconds) if seconds else {}
        compiled = compile_all(division.portions, isa, choices, not settings.get("layer_by_layer"))
        (folder / CODE).write_bytes(compiled.object_code())
        compiled.weights().tofile(folder / WEIGHTS)
    for name, fallback in division.programs.items():
        write(fallback, folder / name)
    contents = Contents(
        instructions=isa.name,
        functions=compiled.functions,
        fallbacks=division.fallbacks,
        wiring=division.wiring.model_dump() if division.wiring else None,
    )
    (folder / CONTENTS).write_text(contents.model_dump_json(indent=1), encoding="utf-8")
    plan = listing(division.portions, compiled.module.routines)
    (folder / PLAN).write_text(plan, encoding="utf-8")
    (folder / HEADER).write_text(c_files.header(contents), encoding="utf-8")
    if contents.functions:
        (folder / EXAMPLE).write_text(c_files.example(contents), encoding="utf-8")
