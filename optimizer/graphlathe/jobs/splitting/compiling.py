"""Compiles fusion groups through Inductor, identical ones once."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.node import map_arg

from graphlathe.archive.writer import write
from graphlathe.backends.aoti import load as aoti
from graphlathe.bundles.wiring import Kernel, Step, form_of, weights_of
from graphlathe.catalog.runtimes import AOTI
from graphlathe.ir.nodes import strip_source
from graphlathe.jobs import workshop
from graphlathe.jobs.job import Optimization
from graphlathe.support.strides import span
from graphlathe.support.wording import root_cause

log = logging.getLogger("graphlathe")
# Each takes seconds to compile. Those that save the most traffic go first.
MOST_KERNELS = 48


@dataclass
class Group:
    step: Step
    program: ExportedProgram
    samples: list[Any]
    bytes_saved: int

    @property
    def arguments(self) -> list[torch.Tensor]:
        """A kernel takes its weights as inputs, so that groups in other layers can share it."""
        return [*weights_of(self.program), *self.samples]

    def fingerprint(self) -> str:
        place = {node: index for index, node in enumerate(self.program.graph.nodes)}
        calls = [
            (node.target, map_arg((node.args, node.kwargs), lambda x: f"%{place[x]}"))
            for node in place
            if node.op != "placeholder"
        ]
        return repr((calls, [(x.dtype, x.device, *form_of([x])) for x in self.arguments]))


def compile_groups(job: Optimization, groups: Sequence[Group], bundle: Path) -> list[str]:
    """Set the `kernel` of each group's step. Returns why any group is left without."""
    alike: dict[str, list[Group]] = {}
    for group in groups:
        alike.setdefault(group.fingerprint(), []).append(group)
    ranked = sorted(alike.values(), key=lambda same: -sum(group.bytes_saved for group in same))
    failures = [
        f"{same[0].step.name} is past the limit of {MOST_KERNELS} kernels"
        for same in ranked[MOST_KERNELS:]
    ]
    orders = []
    for index, same in enumerate(ranked[:MOST_KERNELS]):
        try:
            orders.append((same, _order(job, same[0], bundle.with_name(f"kernel_{index}"))))
        except Exception as error:  # Tracing raises every kind.
            failures.append(f"{same[0].step.name}: {root_cause(error)}")
    outcomes = workshop.fulfil([order for _, order in orders], job.custom_ops)
    for (same, order), (outcome,) in zip(orders, outcomes, strict=True):
        if failure := outcome.failure or _mismatch(same[0], order):
            failures.append(f"{same[0].step.name}: {failure}")
            continue
        shutil.move(order.folder, bundle / order.folder.name)
        for group in same:
            group.step.kernel = Kernel(folder=order.folder.name, inputs=form_of(group.samples))
    return failures


def _order(job: Optimization, group: Group, folder: Path) -> workshop.Conversion:
    # Tracing must not see that two samples happen to share memory.
    inputs = [_alone(tensor) for tensor in group.arguments]
    order = workshop.Conversion(
        backend=AOTI.backend,
        program=folder.with_suffix(".pt2"),
        inputs=folder.with_suffix(".inputs"),
        folder=folder,
        settings={"freezing": False},
        runs=[{"device": job.device}],
    )
    static = torch.export.export(group.program.graph_module, tuple(inputs), strict=False)
    strip_source(static.graph_module)
    write(static, folder.with_suffix(".pt2"))
    torch.save(inputs, order.inputs)
    return order


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, gaps and repeats."""
    memory = tensor.as_strided([span(tensor)], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride())


def _mismatch(group: Group, order: workshop.Conversion) -> str | None:
    """Later operators may rely on strides. The values are checked with the whole result."""
    expected = group.program.graph_module(*group.arguments)
    actual = aoti.start(order.folder, order.runs[0])(group.arguments)
    return None if form_of(expected) == form_of(actual) else "its kernel lays out results otherwise"
