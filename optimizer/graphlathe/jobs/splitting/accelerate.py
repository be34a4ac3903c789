"""Splitting for an accelerator, from a job to its partitions' files."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.fx import Node

from graphlathe.archive.writer import write
from graphlathe.backends.onnx.convert import write_onnx
from graphlathe.bundles.wiring import Step
from graphlathe.catalog.runtimes import ONNXRUNTIME, TORCH
from graphlathe.errors import InvalidOptions, Unsupported
from graphlathe.ir.cost import flops
from graphlathe.ir.marks import KEPT
from graphlathe.jobs.job import Optimization
from graphlathe.jobs.optimized import optimize_graph
from graphlathe.jobs.splitting import probes
from graphlathe.jobs.splitting.draft import Draft, parts_of
from graphlathe.partition.capabilities import Capabilities, Forced, inner_nodes
from graphlathe.partition.decompose import decompose
from graphlathe.partition.flow import Flow
from graphlathe.partition.names import name_of
from graphlathe.partition.plan import Plan, split
from graphlathe.partition.summary import missing_operators, summarize
from graphlathe.profile import Profile, shipped_profile
from graphlathe.report import Decomposition
from graphlathe.support.wording import root_cause

# These bring in operators, or tensors of a rank, that the upload did not have.
# Algebra goes last, because it also removes operators, such as batch norms.
_RESHAPING_PASSES = [["channel-shuffle", "siblings", "convolutions", "edge", "cuda"], ["algebra"]]


@dataclass
class _Attempt:
    draft: Draft
    plan: Plan
    refused: dict[Node, str]
    decompositions: list[Decomposition]

    def cost(self) -> tuple[int, int, int]:
        on_cpu = sum(flops(self.draft.graph, node) for node in self.plan.reasons)
        return on_cpu, len(self.plan.pieces), self.plan.boundary_bytes()


class AcceleratorSplit:
    def __init__(self, job: Optimization) -> None:
        self.profile = profile = _profile(job)
        if profile.runtime == "cuda" and not job.options.dry_run and not torch.cuda.is_available():
            raise Unsupported(
                f"the accelerator {profile.name!r} needs a CUDA device, and this machine has none; "
                "a dry run works without one"
            )
        low = {"fp16": "float16", "bf16": "bfloat16"}.get(job.options.precision)
        if low and profile.dtypes is not None and low not in profile.dtypes:
            raise InvalidOptions(f"precision: the accelerator {profile.name!r} has no {low}")
        self.capabilities = Capabilities(profile)
        self.forced = Forced(job.options.unsupported, job.functional)
        self.min_size = max(profile.min_partition_size, job.options.min_partition_size)
        attempts = [self._attempt(job, [])]
        moves = all(map(self._may_use, ("aten.permute", "aten.reshape")))
        left_out = [] if moves else ["layout"]
        for passes in _RESHAPING_PASSES:
            if job.options.enable or not self._rewrites_cause_fallbacks(job, attempts[-1]):
                break
            left_out = [*left_out, *passes]
            attempts.append(self._attempt(job, left_out))
            attempts[-1].draft.notes.append(
                "Some rewrites were left out: they need what the accelerator lacks."
            )
        chosen = min(attempts, key=_Attempt.cost)
        self.draft, self.plan = chosen.draft, chosen.plan
        self.draft.notes += self.forced.notes()
        self.parts = parts_of(self.plan, "scalar" in profile.boundary)
        self.report = summarize(profile.name, self.plan, self.parts)
        self.report.decompositions = chosen.decompositions
        plan_for = partial(split, self.plan.flow, min_size=self.min_size)
        self.report.missing_operators = missing_operators(self.plan, chosen.refused, plan_for)

    def _attempt(self, job: Optimization, left_out: list[str]) -> _Attempt:
        def keep(node: Node) -> bool:
            return self.forced.claims(node) or self.capabilities.needs_own_spelling(node)

        options = job.options.without(*left_out).model_copy(update={"portable": True})
        # What pays in PyTorch on this device says nothing about any other runtime.
        in_torch = job.options.accelerator is None or self.profile.runtime == job.device == "cuda"
        runtime = TORCH if in_torch else ONNXRUNTIME
        quiet = job.quiet() if left_out else job
        optimized = optimize_graph(quiet, runtime, options=options, keep=keep, timed=in_torch)
        job.progress("partition", 0.7)
        draft = Draft.open(job, optimized)
        decompositions = decompose(draft.graph, self._refusal)
        flow = Flow(draft.graph)
        refused = self._refusals(job, flow)
        return _Attempt(draft, split(flow, refused, self.min_size), refused, decompositions)

    def _may_use(self, name: str) -> bool:
        return self.capabilities.has(name) and name not in self.forced.operators

    def _rewrites_cause_fallbacks(self, job: Optimization, attempt: _Attempt) -> bool:
        """Whether a node falls back for a reason that the upload does not give."""
        refusal = self.capabilities.refusal
        known = {refusal(node) for node in job.functional.graph.nodes if node.op == "call_function"}
        added = (node for node in attempt.refused if node not in KEPT)
        return any(self.forced.by_operator(n) or refusal(n) not in {None, *known} for n in added)

    def _refusal(self, node: Node) -> str | None:
        if reason := self.forced.reason(node) or self.capabilities.refusal(node):
            return reason
        for inner in inner_nodes(node):
            if reason := self.forced.reason(inner) or self.capabilities.refusal(inner):
                return f"it holds {name_of(inner.target)}: {reason}"
        return None

    def _refusals(self, job: Optimization, flow: Flow) -> dict[Node, str]:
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
            return probes.cuda_refusals(flow, job.device == "cuda") | refused
        if self.profile.runtime == ONNXRUNTIME.name:
            return probes.onnx_refusals(flow, refused, job.functional) | refused
        return refused

    def write(self, folder: Path) -> list[Step]:
        steps, runtime = [], self.profile.runtime
        for step, program, _ in self.draft.programs(self.parts):
            write(program, folder / step.program)
            step.device = "cuda" if (step.side, runtime) == ("accelerator", "cuda") else "cpu"
            if (step.side, runtime) == ("accelerator", ONNXRUNTIME.name):
                step.onnx = step.name
                (folder / step.onnx).mkdir()
                try:
                    write_onnx(program, folder / step.onnx)
                except Exception as error:  # The exporter raises every kind.
                    raise Unsupported(
                        f"{step.name} cannot be converted to ONNX: {root_cause(error)}. "
                        "Mark the operator at fault as unsupported."
                    ) from error
            steps.append(step)
        return steps


def _profile(job: Optimization) -> Profile:
    given = job.options.accelerator
    if given is None:
        return Profile(name="default", runtime="cuda" if job.device == "cuda" else "torch")
    return shipped_profile(given) if isinstance(given, str) else given
