"""What the engine hands to a format's builder, and what it gets back."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch.export import ExportedProgram

from graphlathe.backends import loading
from graphlathe.bundles.loaded import Bundle
from graphlathe.catalog.rules import RuleName
from graphlathe.catalog.runtimes import PLAIN, Runtime, entrants
from graphlathe.checking.inputs import Sizes
from graphlathe.checking.running import own_copy
from graphlathe.checking.selection import Load
from graphlathe.checking.verify import Checker, sizes_in
from graphlathe.ir.calls import convert_inputs, flatten_call
from graphlathe.ir.functional import stored_size
from graphlathe.ir.graph import Graph
from graphlathe.limits import ROOMY, Limits
from graphlathe.options import Options, Target
from graphlathe.report import (
    Breakdown,
    Candidate,
    Converted,
    InterfaceChange,
    PassReport,
    Quantization,
    SplitReport,
    TimedWorkload,
    Timing,
    Verification,
)
from graphlathe.support.aliases import Call, Progress
from graphlathe.timing.measure import Rewound, interleave, is_unclear, paired
from graphlathe.timing.tuning import Tuner
from graphlathe.timing.turns import take_turns

_NOTICEABLE = 2**16
_SECONDS = 1.5


@dataclass
class Optimization:
    upload: ExportedProgram
    # The same with no in-place operators; writes to inputs and buffers are outputs.
    functional: ExportedProgram
    options: Options
    target: Target
    device: str
    # The calls that are timed, and the dynamic sizes of the first, which is tuned for.
    loads: list[Load]
    sizes: Sizes
    checker: Checker
    tuner: Tuner
    # Scratch space, removed with the result.
    folder: Path
    progress: Progress
    limits: Limits | None = None
    custom_ops: Sequence[str] = ()
    # What the user gave to check on, and to quantize by.
    own_inputs: Sequence[Call] = ()
    calibration: Sequence[Call] = ()

    def quiet(self) -> "Optimization":
        """The job with no progress reports, which would start over for each further graph."""
        return replace(self, progress=lambda stage, fraction: None)

    def apart(self, tuning_seconds: float | None = None) -> "Optimization":
        """The quiet job, with a folder and a tuning budget of its own."""
        seconds = self.options.tuning_seconds if tuning_seconds is None else tuning_seconds
        tuner = Tuner(self.device, seconds, stored_size(self.upload))
        return replace(self.quiet(), folder=Path(tempfile.mkdtemp(dir=self.folder)), tuner=tuner)

    def entrants(self) -> list[Runtime]:
        named = self.options.runtimes
        rows = entrants(self.options.format, self.device)
        return [row for row in rows if not named or row.name in named]

    def leaves(self, changes: Sequence[InterfaceChange] = ()) -> list[Any]:
        """A copy of the workload, flattened."""
        call = convert_inputs(self.upload, changes, own_copy(self.loads[0].call))
        return flatten_call(self.upload, call)[0]

    def bind(
        self,
        run: Callable[..., Any],
        changes: Sequence[InterfaceChange] = (),
        load: Load | None = None,
    ) -> Callable[[], Any]:
        """`run` on its own copy of the workload, timed from the same state each time."""
        args, kwargs = convert_inputs(self.upload, changes, own_copy((load or self.loads[0]).call))
        changing = [*self.checker.state_of(run), *self.checker.written_inputs((args, kwargs))]
        if not changing:
            return partial(run, *args, **kwargs)
        call, first = Rewound(run, *args, **kwargs), [tensor.clone() for tensor in changing]
        call.rewind = lambda: [x.copy_(saved) for x, saved in zip(changing, first, strict=True)]
        return call

    def time(
        self,
        run: Callable[..., Any],
        changes: Sequence[InterfaceChange],
        load: Load,
        own_threads: bool,
        baseline: Callable[..., Any] | None = None,
    ) -> Timing:
        """`run`, which may have a pool of its `own_threads`, against the upload."""
        baseline = baseline or self.checker.upload_module()
        calls = [self.bind(baseline, (), load), self.bind(run, changes, load)]
        seconds = _SECONDS if load.share else _SECONDS / 15
        if own_threads:
            return paired(*take_turns(calls, self.device, seconds, is_open=is_unclear))
        # The check has warmed both up. An edge result's time here decides nothing.
        if self.target == "edge":
            return paired(*interleave(calls, self.device, _SECONDS / 8, (3, 200), 0))
        return paired(*interleave(calls, self.device, seconds, warmup=1, is_open=is_unclear))

    def time_the_mix(
        self,
        runs: Sequence[tuple[Callable[..., Any], Sequence[InterfaceChange]]],
        seconds: float,
        least: int,
    ) -> list[list[float]]:
        """For each of the runs, samples of the mean time of a call."""
        mix = [load for load in self.loads if load.share]
        by_load = [
            take_turns([self.bind(*run, x) for run in runs], self.device, seconds / len(mix), least)
            for x in mix
        ]
        shares = [load.share for load in mix]
        return [
            [math.sumprod(shares, times) for times in zip(*own, strict=False)]
            for own in zip(*by_load, strict=True)
        ]


@dataclass
class Optimized:
    """Our graph: saved, loaded again and checked."""

    program: ExportedProgram
    path: Path
    # Gives the loaded program as a callable in its initial state.
    module: Callable[[], Callable[..., Any]]
    # For describing the program; it holds no weights.
    graph: Graph
    passes: list[PassReport]
    verification: Verification
    interface: list[InterfaceChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The bytes of weights that each rule added.
    growth: Counter[RuleName] = field(default_factory=Counter)
    # The precision that it computes in.
    precision: str = "original"
    guesses: Counter[tuple[RuleName, bool]] = field(default_factory=Counter)

    def grown_by(self, upload: ExportedProgram) -> dict[RuleName, int]:
        """If it stores over a tenth more than the upload, the rules that added most of that."""
        before = stored_size(upload)
        excess, causes = stored_size(self.program) - before, {}
        for rule, size in self.growth.most_common():
            if excess > max(before / 10, _NOTICEABLE) and size > 0:
                causes[rule], excess = size, excess - size
        return causes


@dataclass
class Delivery:
    """A finished result. A dry run has no path, timing or verification."""

    format: str
    path: Path | None
    optimized: Optimized
    timing: Timing | None
    verification: Verification | None
    needs: list[str]
    notes: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    split: SplitReport | None = None
    breakdown: Breakdown | None = None
    converted: Converted | None = None
    quantization: Quantization | None = None
    # Node name in `optimized.program` -> its partition or fusion group.
    groups: dict[str, str] = field(default_factory=dict)
    workloads: list[TimedWorkload] = field(default_factory=list)

    def loaded(self, job: Optimization) -> Any:
        """As a callable on tensors. That of a bundle can be had `anew`."""
        assert self.path
        if self.format == PLAIN:
            return self.optimized.module()
        bundle = loading.load(self.path, limits=ROOMY, custom_ops=job.custom_ops)
        assert isinstance(bundle, Bundle)
        return bundle.on_tensors

    def timed(
        self,
        job: Optimization,
        run: Callable[..., Any],
        own_threads: bool = False,
        baseline: Callable[..., Any] | None = None,
    ) -> Self:
        found = [
            TimedWorkload(
                sizes=sizes_in(load.call),
                share=load.share,
                timing=job.time(run, self.optimized.interface, load, own_threads, baseline),
            )
            for load in job.loads
        ]
        return replace(self, timing=found[0].timing, workloads=found if len(found) > 1 else [])

    @property
    def slower_elsewhere(self) -> str | None:
        """Sizes outside the mix at which it is clearly slower than the upload."""
        slower = (x for x in self.workloads if not x.share and x.timing.verdict == "slower")
        return next((x.sizes for x in slower), None)
