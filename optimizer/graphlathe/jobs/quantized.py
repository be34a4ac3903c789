"""`precision="int8"`: quantize our float graph, and deliver that as a quantized upload would be."""

import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.backends.loading import load
from graphlathe.backends.protocol import backend_of
from graphlathe.catalog import rules
from graphlathe.catalog.runtimes import PLAIN, Runtime
from graphlathe.checking.verify import sizes_in
from graphlathe.errors import InvalidOptions, Unsupported, VerificationFailed
from graphlathe.ir.calls import flatten_call
from graphlathe.ir.functional import stored_size, stored_tensors
from graphlathe.ir.marks import SPEC
from graphlathe.ir.nodes import module_path
from graphlathe.ir.program import Program
from graphlathe.jobs import entries, race
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.optimized import optimize_graph
from graphlathe.limits import ROOMY
from graphlathe.quantizing import choosing
from graphlathe.quantizing.accuracy import Budget, accuracy
from graphlathe.quantizing.calibrating import calibrate
from graphlathe.quantizing.emitting import label, quantized
from graphlathe.quantizing.running import Runner
from graphlathe.report import Accuracy, Event, LayerError, PassReport, Quantization
from graphlathe.support.aliases import Call
from graphlathe.timing.measure import paired
from graphlathe.timing.tuning import Tuner

log = logging.getLogger("graphlathe")
Deliver = Callable[[Optimization], Delivery]
# Makes the job for another program, which is checked on these calls too.
Prepare = Callable[[ExportedProgram, Optimization, Sequence[Call]], Optimization]

RULE = rules.Precision.QUANTIZE
FEWEST_CALLS, _MOST_CALLS, _PROBING_CALLS = 4, 512, 4
# Of the budget, for each try. The kernels round otherwise than the search, and users' inputs vary.
_SHARES = (0.95, 0.75)
# Tuning the float32 result would not make up for more than this.
_SURELY_FASTER = 1.3
# They shape a graph for its runtime, and so come after the quantizer.
_LATER = (rules.Siblings, rules.Convolutions, rules.Edge, rules.Layout, rules.Delegate)
_RUNTIMES_OWN = (rules.Kernels, rules.Memory, rules.Openvino)


class _NoGain(Exception):
    """Why float32 is delivered."""


def deliver_quantized(job: Optimization, deliver: Deliver, prepare: Prepare) -> Delivery:
    if job.device != "cpu":
        raise InvalidOptions("precision 'int8' needs target 'cpu' or 'edge'")
    plain = {"precision": "original", "tolerance": None, "min_cosine": None, "min_agreement": None}
    in_float = replace(job, options=job.options.model_copy(update=plain))
    try:
        return _in_8_bits(job, in_float, deliver, prepare)
    except _NoGain as reason:
        delivery = deliver(_apart(in_float))
        delivery.notes.append(f"The result is in float32, because {reason}.")
        return delivery


def _in_8_bits(
    job: Optimization, in_float: Optimization, deliver: Deliver, prepare: Prepare
) -> Delivery:
    options = job.options
    runtime = min(job.entrants(), key=lambda row: not row.leads)
    requested = options.enables(RULE) or (options.format == PLAIN and job.target == "edge")
    if options.disables(RULE):
        raise _NoGain(f"{RULE} is disabled")
    if options.format == PLAIN and not requested:
        raise _NoGain(
            "PyTorch runs a quantized graph more slowly. Format 'native' has integer kernels, "
            f"and `--enable {RULE}` gives the graph all the same"
        )
    search = _Search(job, in_float, runtime)
    if runtime.leads and options.format != runtime.format:
        narrowed = in_float.options.model_copy(update={"runtimes": [runtime.name]})
        in_float = replace(in_float, options=narrowed)
    # Or a .pt2 would store its weights as floats.
    portable = replace(in_float, options=in_float.options.model_copy(update={"portable": True}))
    for share in _SHARES:
        chosen = search.choose(share)
        inner = prepare(search.program(chosen).export(), _apart(portable), search.held_back[:1])
        job.progress("compile", 0.6)
        try:
            delivery = deliver(inner.quiet())
        except (Unsupported, VerificationFailed) as error:
            raise _NoGain(f"the quantized graph is out. {error}") from error
        if search.budget.allows(found := search.accuracy_of(delivery)):
            break
    else:
        raise _NoGain(f"the quantized result's error is {found.error:.2g}, past the budget")

    job.progress("measure", 0.8)
    run, speedup, baseline = _loaded(job, delivery), None, None
    for seconds in () if requested else (0, options.tuning_seconds):
        rival = deliver(_apart(in_float, seconds))
        runs = [(_loaded(job, each), each.optimized.interface) for each in (rival, delivery)]
        timing = paired(*job.time_the_mix(runs, race.SECONDS, least=5))
        speedup = timing.speedup
        if delivery.converted and rival.converted:
            baseline = runs[0][0] if not rival.optimized.interface else None
            delivery.converted.before = rival.converted.after
            delivery.notes[0] = "It is timed against our float32 file, under the same runtime."
        if speedup > _SURELY_FASTER or not options.tuning_seconds or runtime.converts:
            break
    if speedup is not None and timing.verdict != "faster":
        rival.notes.append(
            f"The result is in float32, because int8 ran at {speedup:.2f}x its speed."
        )
        return rival
    passes = [*search.floats.passes, search.report(chosen), *delivery.optimized.passes]
    return replace(
        delivery,
        optimized=replace(delivery.optimized, passes=passes, notes=[]),
        quantization=search.summary(chosen, found, speedup),
        notes=[*delivery.notes, *search.notes()],
    ).timed(job, run, delivery.format != PLAIN, baseline)


def _apart(job: Optimization, tuning_seconds: float | None = None) -> Optimization:
    """With a folder and a tuning budget of its own."""
    seconds = job.options.tuning_seconds if tuning_seconds is None else tuning_seconds
    tuner = Tuner(job.device, seconds, stored_size(job.upload))
    return replace(job.quiet(), folder=Path(tempfile.mkdtemp(dir=job.folder)), tuner=tuner)


def _loaded(job: Optimization, delivery: Delivery) -> Any:
    assert delivery.path
    if delivery.format == PLAIN:
        return delivery.optimized.module()
    return load(delivery.path, limits=ROOMY, custom_ops=job.custom_ops).on_tensors  # type: ignore[attr-defined]


class _Search:
    def __init__(self, job: Optimization, in_float: Optimization, runtime: Runtime) -> None:
        self._job, self._runtime, self._began = job, runtime, time.perf_counter()
        self.budget, given = Budget.of(job.options), job.calibration
        if 0 < len(given) < FEWEST_CALLS:
            raise InvalidOptions(
                f"calibration needs at least {FEWEST_CALLS} calls, so that some can be held back, "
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
        self._plan = calibrate(
            graph,
            list(map(self._flat, self._typical)),
            backend_of(maker).integers(),
            lambda done: job.progress("calibrate", 0.2 + 0.2 * done),
        )
        if not self._plan.layers:
            raise _NoGain(next(iter(self._plan.refusals.values()), "it has no float32 layer"))
        job.progress("quantize", 0.4)
        probing = list(map(self._flat, (self._typical or self.held_back)[:_PROBING_CALLS]))
        self._errors = choosing.errors_of(graph, self._plan, probing)
        self._savings = self._timed_savings(probing[0])
        self._order = choosing.ranked(self._errors, self._savings)
        self._tried: dict[int, Accuracy] = {}
        self._seconds = 0.0

    def choose(self, share: float) -> list[Node]:
        def allows(chosen: Sequence[Node]) -> bool:
            if len(chosen) not in self._tried:
                run = Runner(quantized(self._graph, self._plan, chosen))
                count = len(self._expected[0])
                actual = [run(self._flat(call))[-count:] for call in self.held_back]
                self._tried[len(chosen)] = accuracy(self._expected, actual)
                log.info("%d layers in int8: %s", len(chosen), self._tried[len(chosen)])
            return self.budget.allows(self._tried[len(chosen)], share)

        if not (chosen := self._order[: choosing.longest_allowed(self._order, allows)]):
            raise _NoGain("no layer is both faster in int8 and within the error budget")
        self._seconds = self._seconds or time.perf_counter() - self._began
        return chosen

    def program(self, chosen: Sequence[Node], labels: bool = False) -> Program:
        return replace(self._program, graph=quantized(self._graph, self._plan, chosen, labels))

    def accuracy_of(self, delivery: Delivery) -> Accuracy:
        """Of the saved result, as a user would load it."""
        run, changes = _loaded(self._job, delivery), delivery.optimized.interface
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
            times, entries.build(_apart(self._job), recipes, checked=False), strict=True
        ):
            if (found := race.breakdown_of(entry)) is None:
                raise _NoGain(f"the quantized graph is out: {entry.candidate.failure}")
            for kernel in found.kernels:
                own[kernel.module] += kernel.ms  # type: ignore[assignment]
        return {node: times[0][label(node)] - times[1][label(node)] for node in layers}
