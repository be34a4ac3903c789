"""Splitting into fusion groups, from a job to its partitions' files and kernels."""

from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from graphlathe.archive.writer import write
from graphlathe.backends.conforming import doubt
from graphlathe.backends.protocol import backend_of
from graphlathe.bundles.wiring import Step, weights_of
from graphlathe.catalog.runtimes import AOTI
from graphlathe.errors import Unsupported
from graphlathe.ir.nodes import module_path, operator_name
from graphlathe.jobs.job import Optimization
from graphlathe.jobs.optimized import optimize_graph
from graphlathe.jobs.splitting import compiling
from graphlathe.jobs.splitting.draft import Draft, parts_of
from graphlathe.partition import groups
from graphlathe.partition.capabilities import Forced
from graphlathe.partition.flow import Flow
from graphlathe.partition.kinds import Kind, fusion_rules
from graphlathe.partition.plan import Piece, counted
from graphlathe.partition.summary import summarize
from graphlathe.report import FusionGroup


class FusionSplit:
    def __init__(self, job: Optimization) -> None:
        unsupported = job.options.unsupported
        self.kinds_off = {entry for entry in unsupported if entry in list(Kind)}
        self.forced = Forced([e for e in unsupported if e not in self.kinds_off], job.functional)
        if not job.options.dry_run:
            AOTI.require()
        self.draft = Draft.open(job, optimize_graph(job, keep=self.forced.claims))
        self.draft.notes += self.forced.notes()

        job.progress("partition", 0.7)
        flow = Flow(self.draft.graph)
        least = max(2, job.options.min_partition_size)
        self.plan = groups.grow(flow, self._kind, _record(self.draft), least)
        self.plan.reasons = {n: why for n in flow.operators if (why := self.forced.reason(n))}
        self.parts = parts_of(self.plan)
        self.report = summarize("fuser", self.plan, self.parts)
        self.report.groups = [self._describe(p) for p in self.plan.pieces if p.accelerated]

    def _kind(self, node: Node) -> Kind:
        kind = fusion_rules.kind(node)
        if kind is Kind.NOT_FUSIBLE or kind in self.kinds_off or self.forced.reason(node):
            return Kind.NOT_FUSIBLE
        table = backend_of(AOTI).operators()
        return Kind.NOT_FUSIBLE if table and doubt(node, table) else kind

    def _describe(self, piece: Piece) -> FusionGroup:
        nodes = counted(piece.nodes)
        return FusionGroup.model_validate(
            {
                "name": piece.name,
                "kind": groups.kind_of_group(piece, self._kind).value,
                "operators": list(map(operator_name, nodes)),
                "module": _common_module(nodes),
                "kernel": "",
                "bytes_saved": groups.bytes_saved(self.plan.flow, piece),
            }
        )

    def write(self, folder: Path) -> list[Step]:
        described = {group.name: group for group in self.report.groups}
        steps, found = [], []
        for step, program, samples in self.draft.programs(self.parts):
            # Samples would hold nearly every activation. Only dynamic sizes need them to load.
            if not program.range_constraints:
                program.example_inputs = None
            write(program, folder / step.program)
            steps.append(step)
            if step.name in described:
                found.append(
                    compiling.Group(step, program, samples, described[step.name].bytes_saved)
                )
        self.draft.job.progress("compile", 0.75)
        failures = compiling.compile_groups(self.draft.job, found, folder)
        if failures and not any(step.kernel for step in steps):
            raise Unsupported(f"no fusion group could be compiled; {failures[0]}")
        self.draft.notes += [f"A group runs uncompiled. {failure}." for failure in failures]
        for step in steps:
            if step.kernel:
                described[step.name].kernel = step.kernel.folder
        return steps


def _common_module(nodes: list[Node]) -> str:
    levels = zip(*(module_path(node).split(".") for node in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _record(draft: Draft) -> groups.Recorded:
    """The shape and strides of each tensor on the workload. A graph's own are only promises."""
    recorded = {}

    class Recorder(fx.Interpreter):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            if isinstance(result, torch.Tensor) and result.layout == torch.strided:
                form = result.shape, result.stride()
                recorded[node.name] = torch.empty_strided(*form, device="meta")
            return result

    program = draft.flat.program
    Recorder(program.graph_module).run(*weights_of(program), *draft.samples)
    return recorded
