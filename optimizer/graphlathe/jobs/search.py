"""Searches for the layers to quantize, on the job's calibration data."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from graphlathe.backends.protocol import backend_of
from graphlathe.catalog import rules
from graphlathe.catalog.runtimes import PLAIN, Runtime
from graphlathe.checking.verify import sizes_in
from graphlathe.errors import InvalidOptions
from graphlathe.ir.calls import flatten_call
from graphlathe.ir.functional import stored_tensors
from graphlathe.ir.marks import SPEC
from graphlathe.ir.nodes import module_path
from graphlathe.ir.program import Program
from graphlathe.jobs import entries
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.optimized import optimize_graph
from graphlathe.quantizing import choosing
from graphlathe.quantizing.accuracy import Budget, accuracy
from graphlathe.quantizing.calibrating import Plan, calibrate, for_span
from graphlathe.quantizing.emitting import label, quantized
from graphlathe.quantizing.running import Runner
from graphlathe.report import Accuracy, Event, LayerError, PassReport, Quantization
from graphlathe.support.aliases import Call

log = logging.getLogger("graphlathe")
RULE = rules.Precision.QUANTIZE
_FEWEST_CALLS, _MOST_CALLS, _PROBING_CALLS = 4, 512, 4
# How much a faster span adds to the error.
_FASTER_SPAN = 1.2
# They shape a graph for its runtime, and so come after the quantizer.
_LATER = (rules.Siblings, rules.Convolutions, rules.Edge, rules.Layout, rules.Delegate)
_RUNTIMES_OWN = (rules.Kernels, rules.Memory, rules.Openvino)


class NoGain(Exception):
    """Why float32 is delivered."""


class Search:
    def __init__(self, job: Optimization, in_float: Optimization, runtime: Runtime) -> None:
        self._job, self._runtime, self._began = job, runtime, time.perf_counter()
        self.budget, given = Budget.of(job.options), job.calibration
        if 0 < len(given) < _FEWEST_CALLS:
            raise InvalidOptions(
                f"calibration needs at least {_FEWEST_CALLS} calls, so that some can be held back, "
                f"and has {len(given)}. Save a batch as `list(batch.split(size))`."
            )
        given = list(given[:: -(-len(given) // _MOST_CALLS) or 1])
        self._typical = [call for at, call in enumerate(given) if at % 4 != 3]
        self.held_back = given[3::4] or job.own_inputs or [job.checker.cases[0].call]
        upload = job.checker.upload_module
        try:
            self._expected = [self._observed(upload(), call) for call in self.held_back]
            # A call of another form would go wrong in the graph, which has no guards.
            for call in {sizes_in(call): call for call in self._typical}.values():
                self._observed(upload(), call)
        except Exception as error:
            raise InvalidOptions(f"the program refuses a calibration input: {error}") from error

        bare = in_float.options.without(*(step.step() for step in (*_LATER, *_RUNTIMES_OWN)))
        bare = bare.model_copy(update={"channels_last": [], "shuffle_inputs": []})
        self.floats = optimize_graph(in_float.quiet(), runtime, options=bare, timed=False)
        self._program = Program.open(self.floats.program, job.sizes)
        self._graph = graph = self._program.graph
        maker = job.options.made_for if job.target == "edge" else runtime
        self._kind = backend_of(maker).integers()
        self._plan = self._careful = calibrate(
            graph,
            list(map(self._flat, self._typical)),
            self._kind,
            lambda done: job.progress("calibrate", 0.2 + 0.2 * done),
        )
        if not self._plan.layers:
            raise NoGain(next(iter(self._plan.refusals.values()), "it has no float32 layer"))
        job.progress("quantize", 0.4)
        probing = list(map(self._flat, (self._typical or self.held_back)[:_PROBING_CALLS]))
        self._errors = choosing.errors_of(graph, self._plan, probing)
        self._savings = self._timed_savings(probing[0])
        self._order = choosing.ranked(self._errors, self._savings)
        self._tried: dict[int, Accuracy] = {}
        self._seconds = 0.0

    def choose(self, share: float) -> list[Node]:
        """It may spend this `share` of the budget."""
        self._plan = self._careful

        def allows(chosen: Sequence[Node], share: float = share) -> bool:
            if len(chosen) not in self._tried:
                self._tried[len(chosen)] = self._simulated(self._careful, chosen)
            return self.budget.allows(self._tried[len(chosen)], share)

        if not (chosen := self._order[: choosing.longest_allowed(self._order, allows)]):
            raise NoGain("no layer is both faster in int8 and within the error budget")
        span = self._kind.faster_span
        if span and chosen == self._order and allows(chosen, share / _FASTER_SPAN):
            faster = for_span(self._careful, span)
            if self.budget.allows(self._simulated(faster, chosen), share):
                self._plan = faster
        self._seconds = self._seconds or time.perf_counter() - self._began
        return chosen

    def program(self, chosen: Sequence[Node], labels: bool = False) -> Program:
        return replace(self._program, graph=quantized(self._graph, self._plan, chosen, labels))

    def accuracy_of(self, delivery: Delivery) -> Accuracy:
        """Of the saved result, as a user would load it."""
        run, changes = delivery.loaded(self._job), delivery.optimized.interface
        fresh = delivery.optimized.module if delivery.format == PLAIN else run.anew
        return accuracy(
            self._expected, [self._observed(fresh(), x, changes) for x in self.held_back]
        )

    def report(self, chosen: Sequence[Node]) -> PassReport:
        reasons = self._plan.refusals | {
            node: "it would break the error budget" if node in self._order else "it is no faster"
            for node in self._plan.layers
            if node not in chosen
        }

        def event(node: Node) -> Event:
            return Event(rule=str(RULE), module=module_path(node), detail=reasons.get(node, ""))

        return PassReport(
            name=RULE.step(),
            seconds=self._seconds,
            nodes_before=self._graph.operator_count(),
            nodes_after=self.program(chosen).graph.operator_count(),
            rewrites=list(map(event, sorted(chosen))),
            refusals=list(map(event, sorted(reasons))),
        )

    def summary(
        self, chosen: Sequence[Node], found: Accuracy, speedup: float | None
    ) -> Quantization:
        layers = [
            LayerError(module=module_path(node), error=error**0.5, quantized=node in chosen)
            for node, error in Counter(self._errors).most_common()
        ]
        return Quantization(
            calibrated_on=len(self._typical),
            measured_on=len(self.held_back),
            accuracy=found,
            budget=Accuracy(**vars(self.budget)),
            over_float32=speedup,
            layers=layers,
        )

    def notes(self) -> list[str]:
        if self._typical:
            return []
        return [
            "With no calibration data, only weights were quantized, and inputs that can be scaled "
            "at run time. The error was measured on "
            + ("your inputs." if self._job.own_inputs else "the export's sample input alone.")
        ]

    def _simulated(self, plan: Plan, chosen: Sequence[Node]) -> Accuracy:
        run, count = Runner(quantized(self._graph, plan, chosen)), len(self._expected[0])
        found = accuracy(self._expected, [run(self._flat(x))[-count:] for x in self.held_back])
        log.info("%d layers in int8: %s", len(chosen), found)
        return found

    def _flat(self, call: Call) -> list[Any]:
        """The graph's inputs, which include its buffers as they were saved."""
        stored, given = (
            stored_tensors(self.floats.program),
            iter(flatten_call(self._job.upload, call)[0]),
        )
        targets = (SPEC[node].target for node in self._graph.inputs)
        return [stored[target] if target else next(given) for target in targets]

    def _observed(self, run: Callable[..., Any], call: Call, changes: Any = ()) -> list[Any]:
        values = self._job.checker.observe(run, call, 0, changes).values
        return [got for name, got in values.items() if name.startswith("output")]

    def _timed_savings(self, inputs: Sequence[Any]) -> dict[Node, float]:
        """Each layer's time in float32 less that in int8, where the runtime can time its layers."""
        layers = list(self._plan.layers)
        if not self._runtime.leads or self._job.options.enables(RULE):
            (run := Runner(self._graph))(inputs)
            return {node: run.seconds[node] for node in layers}
        recipes = [
            entries.Recipe(
                self._runtime,
                replace(self.floats, program=self.program(chosen, labels=True).export()),
                name,
                {"layer_by_layer": True},
            )
            for name, chosen in (("float32", []), ("int8", layers))
        ]
        times = [Counter[str](), Counter[str]()]
        for own, entry in zip(
            times, entries.build(self._job.apart(), recipes, checked=False), strict=True
        ):
            if (found := entry.breakdown) is None:
                raise NoGain(f"the quantized graph is out: {entry.candidate.failure}")
            for kernel in found.kernels:
                own[kernel.module] += kernel.ms  # type: ignore[assignment]
        return {node: times[0][label(node)] - times[1][label(node)] for node in layers}
