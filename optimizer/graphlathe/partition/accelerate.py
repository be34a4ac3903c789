"""Splitting for an accelerator, from a job to its partitions' files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.fx import Node

from graphlathe.archive.writer import write
from graphlathe.errors import Unsupported
from graphlathe.job import Job, Optimized
from graphlathe.optimized import optimize_graph
from graphlathe.partition import backends
from graphlathe.partition.capabilities import Capabilities, Forced, inner_nodes
from graphlathe.partition.decompose import decompose
from graphlathe.partition.draft import Draft, parts_of
from graphlathe.partition.flow import Flow
from graphlathe.partition.names import name_of
from graphlathe.partition.pieces import Part
from graphlathe.partition.plan import Plan, split
from graphlathe.partition.summary import missing_operators, summarize
from graphlathe.partition_report import SplitReport
from graphlathe.profile import Profile, shipped_profile
from graphlathe.runtimes import onnx, workshop
from graphlathe.runtimes.split import Step


class AcceleratorSplit:
    def __init__(self, job: Job) -> None:
        self.profile = profile = _profile(job)
        if profile.runtime == "cuda" and not job.options.dry_run and not torch.cuda.is_available():
            raise Unsupported(
                f"the accelerator {profile.name!r} needs a CUDA device, and this machine has none; "
                "a dry run works without one"
            )
        self.capabilities = Capabilities(profile)
        self.forced = Forced(job.options.unsupported, job.functional)
        self.draft = Draft.open(job, self._optimize(job))
        self.draft.notes += self.forced.notes()

        job.progress("partition", 0.7)
        decompositions = decompose(self.draft.graph, self._refusal)
        flow = Flow(self.draft.graph)
        self.refused = self._refusals(job, flow)
        min_size = max(profile.min_partition_size, job.options.min_partition_size)
        plan_for: Callable[[dict[Node, str]], Plan] = partial(split, flow, min_size=min_size)
        self.plan = plan_for(self.refused)
        self.parts: list[Part] = parts_of(self.plan, "scalar" in profile.boundary)
        self.report: SplitReport = summarize(profile.name, self.plan, self.parts)
        self.report.decompositions = decompositions
        self.report.missing_operators = missing_operators(self.plan, self.refused, plan_for)

    def _optimize(self, job: Job) -> Optimized:
        """Plain ATen, without the rewrites that would bring in what the accelerator lacks."""
        profile, has = self.profile, self.capabilities.has
        disable = list(job.options.disable)
        if profile.operators is not None or profile.max_rank is not None:
            disable += [] if "conv-shuffle" in job.options.enable else ["conv-shuffle"]
        if not has("aten.permute"):
            disable.append("layout")
        options = job.options.model_copy(update={"portable": True, "disable": disable})

        def keep(node: Node) -> bool:
            return self.forced.claims(node) or self.capabilities.needs_own_spelling(node)

        # What pays in PyTorch on this device says nothing about any other runtime.
        in_torch = job.options.accelerator is None or profile.runtime == job.device == "cuda"
        runtime = "torch" if in_torch else "onnx"
        return optimize_graph(job, runtime, options=options, keep=keep, timed=in_torch)  # type: ignore[arg-type]

    def _refusal(self, node: Node) -> str | None:
        if reason := self.forced.reason(node) or self.capabilities.refusal(node):
            return reason
        for inner in inner_nodes(node):
            if reason := self.forced.reason(inner) or self.capabilities.refusal(inner):
                return f"it holds {name_of(inner.target)}: {reason}"
        return None

    def _refusals(self, job: Job, flow: Flow) -> dict[Node, str]:
        refused = {node: reason for node in flow.operators if (reason := self._refusal(node))}
        if "scalar" not in self.profile.boundary:
            # A size that the accelerator may not compute, and may not be handed, keeps its readers.
            barred: dict[Node, str] = {}
            for node in flow.reads:
                causes = (barred[x] for x in node.all_input_nodes if x in barred)
                if node not in flow.sizes:
                    if cause := next(causes, None):
                        refused.setdefault(node, f"it reads a dynamic size, and {cause}")
                elif cause := self.forced.by_operator(node) or next(causes, None):
                    barred[node] = cause
        if self.profile.runtime == "cuda":
            return backends.cuda_refusals(flow, job.device == "cuda") | refused
        if self.profile.runtime == "onnxruntime":
            return backends.onnx_refusals(flow, refused, job.folder) | refused
        return refused

    def write(self, folder: Path) -> list[Step]:
        steps, runtime = [], self.profile.runtime
        for step, program, _ in self.draft.programs(self.parts):
            write(program, folder / step.program)
            step.device = "cuda" if (step.side, runtime) == ("accelerator", "cuda") else "cpu"
            if (step.side, runtime) == ("accelerator", "onnxruntime"):
                step.onnx = step.name
                (folder / step.onnx).mkdir()
                try:
                    onnx.convert(program, folder / step.onnx, {})
                except Exception as error:  # The exporter raises every kind.
                    raise Unsupported(
                        f"{step.name} cannot be converted to ONNX: {workshop.reason(error)}. "
                        "Mark the operator at fault as unsupported."
                    ) from error
            steps.append(step)
        return steps


def _profile(job: Job) -> Profile:
    given = job.options.accelerator
    if given is None:
        return Profile(name="default", runtime="cuda" if job.device == "cuda" else "torch")
    return shipped_profile(given) if isinstance(given, str) else given
