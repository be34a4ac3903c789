"""Chooses each layer's kernel by timing it in its place, with the caches as the model leaves them.

The whole model is built a few times. The first build takes each site's first option, the second its
second, and so on, and each site then gets the option that ran fastest.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch

from graphlathe.backends.native.code.machine import Library
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.compiling import Compiled, compile_all
from graphlathe.backends.native.contents import exported
from graphlathe.backends.native.dividing import Portion
from graphlathe.backends.native.load import Model, NativeCall
from graphlathe.backends.native.lowering.walk import order_of
from graphlathe.ir.marks import ORDER
from graphlathe.ir.nodes import is_tensor
from graphlathe.support.hardware import total_memory
from graphlathe.timing.measure import NOISE
from graphlathe.timing.remembered import Remembered
from graphlathe.timing.tuning import made_up
from graphlathe.timing.turns import take_turns

log = logging.getLogger("graphlathe")
_MOST_BUILDS = 4
_SECONDS = 1.2


def tuned_choices(
    portions: Sequence[Portion], isa: InstructionSet, seconds: float
) -> dict[str, int]:
    """For each site, the number of its option. No build is begun that would pass `seconds`."""
    began, remembered = time.perf_counter(), Remembered("cpu")
    first = compile_all(portions, isa, depth_first=False)
    # Generating the code is about a third of a build.
    each = 3 * (time.perf_counter() - began)
    sites = {site: options for site, options in first.sites.items() if len(options) > 1}
    known = {site: remembered.get((site, options)) for site, options in sites.items()}
    chosen = {site: sites[site].index(name) for site, name in known.items() if name in sites[site]}
    undecided = {site: len(options) for site, options in sites.items() if site not in chosen}
    count = min(
        _MOST_BUILDS,
        max(undecided.values(), default=0),
        math.floor((seconds - _SECONDS) / each) * torch.get_num_threads(),
        total_memory() // 8 // max(first.module.weight_bytes, 1),
    )
    if count < 2:
        return chosen

    def builds() -> Iterator[Compiled]:
        yield compile_all(portions, isa, chosen, depth_first=False) if chosen else first
        for number in range(1, count):
            others = {site: number % options for site, options in undecided.items()}
            yield compile_all(portions, isa, chosen | others, depth_first=False)

    times = _times(portions, list(_with_code(builds())))
    for site in undecided if times else ():
        ratios = [np.median(own[site] / times[0][site]) + NOISE for own in times]
        ratios[0] = 1
        chosen[site] = int(np.argmin(ratios[: undecided[site]]))
        remembered.put((site, sites[site]), sites[site][chosen[site]])
        shown = dict(zip(sites[site], np.round(ratios, 2).tolist(), strict=False))
        log.debug("%.0f us, %s: %s", np.median(times[0][site]) / 1e3, site, shown)
    return chosen


def _with_code(builds: Iterator[Compiled]) -> Iterator[tuple[Compiled, bytes]]:
    """LLVM runs in forks, since it takes one module at a time in a process."""

    def begin(build: Compiled) -> tuple[Compiled, Any, Any]:
        receiver, sender = get_context("fork").Pipe(duplex=False)
        work = get_context("fork").Process(target=lambda: sender.send_bytes(build.object_code()))
        work.start()
        sender.close()
        return build, work, receiver

    for build, work, receiver in list(map(begin, islice(builds, _MOST_BUILDS))):
        yield build, receiver.recv_bytes()
        work.join()


def _times(
    portions: Sequence[Portion], builds: Sequence[tuple[Compiled, bytes]]
) -> list[dict[str, np.ndarray]]:
    """For each build, each site's nanoseconds in each round. None if other work took the cores."""
    inputs = []
    for portion in portions:
        for node in filter(is_tensor, portion.graph.inputs):
            ORDER[node] = tuple(order_of(node))
        inputs.append([_varied(made_up(portion.graph, node)) for node in portion.graph.inputs])
    logs: list[list[np.ndarray]] = [[] for _ in builds]
    calls = [_logging_call(*pair, inputs, own) for pair, own in zip(builds, logs, strict=True)]
    samples = take_turns(calls, "cpu", _SECONDS, least=4)
    if samples[0].disturbed:
        return []
    found = []
    for (build, _), own in zip(builds, logs, strict=True):
        parts = np.array_split(np.diff(own), len(samples[0]))
        steps = np.array([np.min(part, 0) for part in parts]).T
        sites = [
            site
            for routine in build.module.routines
            for site in (*(step.site for step in routine.steps), None)
        ]
        found.append({site: np.zeros(len(parts)) for site in build.sites})
        for site, spent in zip(sites, steps, strict=False):
            if site:
                found[-1][site] += spent
    return found


def _varied(given: Any) -> Any:
    """Paired products take another path on rows of one value."""
    floats = isinstance(given, torch.Tensor) and given.is_floating_point()
    return given.uniform_(generator=torch.Generator().manual_seed(0)) if floats else given


def _logging_call(
    build: Compiled, code: bytes, inputs: Sequence[list[Any]], marks: list[np.ndarray]
) -> Callable[[], None]:
    library = Library(code, exported(build.functions))
    model = Model(library, build.weights(), torch.get_num_threads())
    calls = [NativeCall(model, function) for function in build.functions]

    def run() -> None:
        with model.timing(build.functions) as own:
            for call, given in zip(calls, inputs, strict=True):
                call(given)
        marks.append(own)

    return run
