"""A split on its way to becoming a bundle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.bundles.calling import Restored
from graphlathe.bundles.flatten import Flat, flatten
from graphlathe.bundles.refusals import limit_indices
from graphlathe.bundles.wiring import Step, Wiring, size_value, weights_of
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import FROZEN, KEPT, SPARSE
from graphlathe.ir.nodes import aten, op, operand, tensors_in
from graphlathe.jobs.job import Optimization, Optimized
from graphlathe.partition import pieces
from graphlathe.partition.pieces import Part
from graphlathe.partition.plan import Plan
from graphlathe.support.strides import arrange, memory_order


@dataclass
class Draft:
    job: Optimization
    optimized: Optimized
    flat: Flat
    graph: Graph
    notes: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, job: Optimization, optimized: Optimized) -> "Draft":
        flat = flatten(optimized.program, job.upload)
        limit_indices(flat)
        graph = pieces.open_flat(flat.program, job.sizes)
        by_name = {node.name: node for node in graph.fx.nodes}
        # A saved program has forgotten both of these.
        for known in optimized.graph.fx.nodes:
            if known.name in by_name and known in KEPT:
                KEPT[by_name[known.name]] = FROZEN[by_name[known.name]] = True
            if known.name in by_name and any(x.layout != torch.strided for x in tensors_in(known)):
                SPARSE.add(by_name[known.name])
        results = zip(operand(graph.output), flat.signature.results, strict=True)
        for node in [node for node, result in results if not result.writes]:
            _leave_strides_to_the_bundle(graph, node)
        return cls(job, optimized, flat, graph)

    @cached_property
    def samples(self) -> list[Any]:
        """The workload, as the partitions will get it."""
        seen: list[Any] = []

        def record(inputs: list[Any]) -> Sequence[torch.Tensor]:
            seen.extend(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs)
            results = self.flat.program.graph_module(*weights_of(self.flat.program), *inputs)
            # A run is what was checked against the upload; the graph's metadata was not.
            for described, result in zip(self.flat.signature.results, results, strict=True):
                if memory_order(result) and arrange(result, described.order) is not result:
                    described.order = _order(result)
                    described.strides = described.strides and list(result.stride())
            return results

        restored = Restored(record, self.flat.signature, self.flat.state)
        self.job.bind(restored, self.optimized.interface)()
        return seen

    def wiring(self, steps: list[Step]) -> Wiring:
        return Wiring(
            device=self.job.device,
            inputs=[node.name for node in self.graph.inputs],
            steps=steps,
            results=[node.name for node in operand(self.graph.output)],
        )

    def programs(self, parts: Sequence[Part]) -> Iterator[tuple[Step, ExportedProgram, list[Any]]]:
        """Each part as a program that PyTorch runs, with the inputs that the workload gives it."""
        values = dict(zip(self.graph.inputs, self.samples, strict=True))
        last_reader = {node: part for part in parts for node in part.inputs}
        for part in parts:
            samples = [size_value(size, self.samples) for size in part.sizes.values()]
            samples += [values[node] for node in part.inputs]
            orders = [None] * len(part.sizes) + [_order(values[node]) for node in part.inputs]
            program = pieces.export(part, self.flat.program, samples, orders)
            results = program.graph_module(*weights_of(program), *samples)
            values.update(zip(part.outputs, results, strict=True))
            for node in part.inputs:
                if last_reader[node] is part:
                    del values[node]
            step = Step(
                name=part.piece.name,
                side="accelerator" if part.piece.accelerated else "fallback",
                program=f"{part.piece.name}.pt2",
                device=self.job.device,
                sizes=list(part.sizes.values()),
                inputs=[node.name for node in part.inputs],
                outputs=[node.name for node in part.outputs],
                orders=[_order(result) for result in results],
            )
            yield step, program, samples


def parts_of(plan: Plan, numbers_cross: bool = False) -> list[Part]:
    return [
        pieces.extract(plan.flow, piece, numbers_cross or not piece.accelerated)
        for piece in plan.pieces
    ]


def _order(tensor: torch.Tensor) -> list[int]:
    return list(memory_order(tensor) or range(tensor.dim()))


def _leave_strides_to_the_bundle(graph: Graph, result: Node) -> None:
    """A bundle gives its results their strides, so no accelerator has to be able to."""
    copy = operand(result) if op(result) is aten.permute.default else result
    if op(copy) is not aten.contiguous.default or len(copy.users) + len(result.users) != 2:
        return
    with graph.before(result):
        new = operand(copy) if copy is result else graph.permute(operand(copy), operand(result, 1))
    if new.op == "call_function":
        graph.replace({result: new})
