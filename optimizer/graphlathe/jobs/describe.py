"""Writes the report of a finished job."""

import math
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe import __version__
from graphlathe.backends.protocol import backend_of
from graphlathe.checking.running import Stepper
from graphlathe.ir.cost import total_flops
from graphlathe.ir.functional import stored_size
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import SPEC
from graphlathe.ir.nodes import (
    all_nodes,
    arguments,
    aten,
    is_random,
    is_tensor,
    module_path,
    operator_name,
    shape,
)
from graphlathe.ir.program import Program
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.passes.layout import Census, census
from graphlathe.report import (
    Environment,
    Figures,
    GraphNode,
    Graphs,
    InterfaceChange,
    ModuleTime,
    Report,
    Traffic,
)
from graphlathe.support.torch_private import executed_copies
from graphlathe.timing.remembered import hardware

# The least and the most calls behind each module's time.
_MODULE_CALLS, _MODULE_SECONDS = (3, 9), 0.3


def report(job: Optimization, delivery: Delivery, exported_with: str | None) -> Report:
    optimized = delivery.optimized
    original = Program.open(job.functional, job.sizes).lowered()
    converter = backend_of(job.options.made_for).traits("edge").converter
    strides = job.target != "edge" or not (converter and converter.cancels_permutes)
    before, after = census(original, strides), census(optimized.graph, strides)
    sizes = [stored_size(job.upload), stored_size(optimized.program)]
    if files := delivery.converted:
        after = after.as_counted(files.after.transposes, optimized.graph)
        sizes[1] = files.after.size_bytes
        if files.before:
            before = before.as_counted(files.before.transposes, original)
            sizes[0] = files.before.size_bytes
    copies_before, times_before = _trace(job, job.functional, ())
    # An upload that is returned unchanged may write in place, which stepping must not.
    stepped = optimized.program if optimized.passes else job.functional
    copies_after, times_after = _trace(job, stepped, optimized.interface)
    if found := delivery.breakdown:
        times_after = defaultdict(float, {x.module: times_after[x.module] for x in found.fallbacks})
        for kernel in found.kernels:
            times_after[kernel.module] += kernel.ms
    if job.options.strip_source:
        for transpose in after.transposes:
            transpose.source = None
    return Report(
        target=job.target,
        format=delivery.format,
        options=job.options,
        environment=Environment(
            hardware=hardware(job.device),
            threads=torch.get_num_threads(),
            torch=str(torch.__version__),
            exported_with=exported_with,
            graphlathe=__version__,
        ),
        before=_figures(job.upload, original, before, copies_before, sizes[0]),
        after=_figures(optimized.program, optimized.graph, after, copies_after, sizes[1]),
        timing=delivery.timing,
        verification=delivery.verification,
        workloads=delivery.workloads,
        passes=optimized.passes,
        needs=delivery.needs,
        notes=[*_notes(job, delivery), *optimized.notes, *delivery.notes],
        interface=optimized.interface,
        transposes=after.transposes,
        missing_handlers=after.missing_handlers,
        modules=[
            ModuleTime(module=name, before_ms=times_before[name], after_ms=times_after[name])
            for name in {**times_before, **times_after}
        ],
        candidates=delivery.candidates,
        split=delivery.split,
        breakdown=delivery.breakdown,
        converted=delivery.converted,
        quantization=delivery.quantization,
        graphs=Graphs(
            before=_listing(original, replace(before, channels_last=set()), {}),
            after=_listing(optimized.graph, after, delivery.groups),
        ),
    )


def _figures(
    program: ExportedProgram, graph: Graph, found: Census, copies: Traffic, size: int
) -> Figures:
    return Figures(
        nodes=sum(node.op == "call_function" for node in all_nodes(program.graph_module)),
        flops=total_flops(graph),
        size_bytes=size,
        transposes=Traffic(
            count=len(found.transposes), bytes=sum(item.bytes for item in found.transposes)
        ),
        layout_copies=copies,
    )


def _trace(
    job: Optimization, program: ExportedProgram, changes: Sequence[InterfaceChange]
) -> tuple[Traffic, dict[str, float]]:
    """The copies into another memory order that one call makes, and its time by module."""
    leaves = job.leaves(changes)
    stepper = Stepper(program)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler chats on standard error
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        stepper.results(leaves)
    copies = Traffic()
    for to, source in executed_copies(profile):
        if to.sizes == source.sizes and _reorders(to.sizes, to.strides, source.strides):
            copies.count += 1
            copies.bytes += math.prod(to.sizes) * to.dtype.itemsize
    runs: list[dict[Node, float]] = []
    deadline = time.perf_counter() + _MODULE_SECONDS
    while len(runs) < _MODULE_CALLS[0] or (
        len(runs) < _MODULE_CALLS[1] and time.perf_counter() < deadline
    ):
        stepper.results(leaves)
        runs.append(dict(stepper.seconds))
    times: dict[str, float] = defaultdict(float)
    for node in stepper.seconds:
        times[module_path(node)] += 1e3 * statistics.median(run[node] for run in runs)
    return copies, times


def _reorders(sizes: Sequence[int], to: Sequence[int], source: Sequence[int]) -> bool:
    if not len(sizes) == len(to) == len(source):
        return False
    moving = [axis for axis, size in enumerate(sizes) if size > 1 and source[axis]]
    return sorted(moving, key=to.__getitem__) != sorted(moving, key=source.__getitem__)


def _listing(graph: Graph, found: Census, groups: Mapping[str, str]) -> list[GraphNode]:
    def listed(node: Node) -> bool:
        stored = node in SPEC and SPEC[node].target
        return node.op in ("placeholder", "call_function") and not stored

    def layout(node: Node) -> Literal["channels-first", "channels-last", "other"]:
        if node in found.channels_last:
            return "channels-last"
        return "channels-first" if is_tensor(node) and len(shape(node)) > 3 else "other"

    transposes = Counter(transpose.node for transpose in found.transposes)
    return [
        GraphNode(
            name=node.name,
            operator=operator_name(node),
            module=module_path(node),
            inputs=[source.name for source in node.all_input_nodes if listed(source)],
            shape="x".join(map(str, shape(node))) if is_tensor(node) else "",
            layout=layout(node),
            transpose=transposes[node.name],
            group=groups.get(node.name),
        )
        for node in graph.nodes
        if listed(node)
    ]


def _notes(job: Optimization, delivery: Delivery) -> list[str]:
    notes = []
    if any(map(_trains, job.upload.graph.nodes)):
        notes.append(
            "The program was exported in training mode, and the result keeps that behaviour "
            "(dropout, batch statistics). Call model.eval() before exporting for inference."
        )
    if job.upload.example_inputs is None:
        notes.append("The program has no sample inputs, so torch does not enforce its guards.")
    if job.tuner.skipped:
        notes.append(
            f"The tuning budget ran out; the cost model made {job.tuner.skipped} of the choices."
        )
    if job.tuner.disturbed or (delivery.timing and delivery.timing.disturbed):
        notes.append(
            "Other work was using the cores. Choices that could not be timed follow the cost "
            "model, and the figures are rough. Optimize again on a quiet machine."
        )
    if job.target == "edge" and not delivery.converted:
        notes.append("Latency is PyTorch's on this machine, which says little about the device.")
    elif delivery.timing and delivery.timing.verdict == "slower":
        notes.append(
            f"As requested, it takes {1 / delivery.timing.speedup:.2f}x the upload's time."
        )
    elif delivery.timing and delivery.timing.verdict == "unclear":
        notes.append("The timing cannot tell whether the result is faster than the upload.")
    if delivery.slower_elsewhere:
        notes.append(f"It is slower than the upload at {delivery.slower_elsewhere}.")
    if grown := delivery.optimized.grown_by(job.upload):
        causes = ", ".join(f"{rule} ({size / 2**20:.1f} MiB)" for rule, size in grown.items())
        notes.append(f"The result stores more than the upload, for the sake of {causes}.")
    return notes


def _trains(node: Node) -> bool:
    name = operator_name(node)
    if node.target is aten._native_batch_norm_legit_functional.default:
        return True
    if "batch_norm" in name and name.startswith("aten."):
        given = arguments(node)
        return bool(given.get("training") and given.get("running_mean"))
    return is_random(node) and ("dropout" in name or "attention" in name)
