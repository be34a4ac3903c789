"""Chooses between versions of a region by timing them, and remembers the choice."""

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from graphlathe.errors import Unsupported
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import CONSTANT, ORDER
from graphlathe.ir.nodes import constant, dtype, is_tensor, rank, shape, value
from graphlathe.support.strides import inverse
from graphlathe.timing.measure import interleave
from graphlathe.timing.remembered import Remembered
from graphlathe.timing.standings import clear_winner

log = logging.getLogger("graphlathe")
_LEAST_CROWD, _MOST_CROWD = 8 * 2**20, 64 * 2**20


class Bench:
    """Runs regions as they would run within a model. This one does so in eager PyTorch."""

    def __init__(self, crowd: torch.Tensor) -> None:
        self.crowd = crowd

    def prepare(self, region: Graph) -> partial[Any]:
        module, inputs = runnable(region)
        return partial(module.forward, *inputs)

    def disturb(self, call: partial[Any]) -> None:
        """Do to the caches what the rest of a model would do before `call`."""
        self.crowd.sum()
        for given in call.args:
            if isinstance(given, torch.Tensor):
                given.mul_(True)  # inputs were written just before


class Tuner:
    def __init__(self, device: str, seconds: float, footprint: int = 0):
        """`footprint` is the size of the program's weights, in bytes."""
        self.device = device
        # In a model, the other layers push a layer's weights and code out of the caches between
        # its calls. Timed alone with all that still cached, a region would seem to read for free.
        self._crowd = torch.ones(
            min(_LEAST_CROWD + footprint, _MOST_CROWD) // 4096, 1024, device=device
        )
        self._benches: dict[type[Bench], Bench] = {}
        self.seconds_left = seconds
        self.skipped = 0
        self._remembered = Remembered(device)
        self._open: set[tuple[str, ...]] = set()
        self.disturbed = 0

    def choose(
        self, key: str, versions: Mapping[str, Callable[[], Graph]], bench: type[Bench] = Bench
    ) -> str | None:
        """The name of the version that is clearly the fastest, or of the first if none is faster.

        None if timing cannot tell, or once the budget is spent.
        """
        question = bench.__name__, key, *versions
        if (known := self._remembered.get(question)) in versions:
            return known
        if question in self._open:
            return None
        if self.seconds_left <= 0:
            self.skipped += 1
            return None
        start = time.perf_counter()
        ready = self._benches.setdefault(bench, bench(self._crowd))
        winner = self._race(key, versions, ready)
        self.seconds_left -= time.perf_counter() - start
        if winner is None:
            self._open.add(question)
        else:
            self._remembered.put(question, winner)
        return winner

    def _race(
        self, key: str, versions: Mapping[str, Callable[[], Graph]], bench: Bench
    ) -> str | None:
        calls = {}
        for name, build in versions.items():
            region = build()
            try:
                call = bench.prepare(region)
                call()
            except (RuntimeError, IndexError, Unsupported) as error:
                log.debug("%s does not run here: %s", name, error)
            else:
                calls[name] = call
        if len(calls) < 2:
            return next(iter(calls or versions))
        runs = list(calls.values())
        samples = interleave(
            runs,
            self.device,
            0.06,
            (6, 21),
            1,
            lambda at, _: bench.disturb(runs[at]),
            lambda samples: clear_winner(samples) is None,
        )
        log.debug("%s: %s", key, dict(zip(calls, map(statistics.median, samples), strict=True)))
        self.disturbed += samples[0].disturbed
        best = None if samples[0].disturbed else clear_winner(samples)
        return None if best is None else [*calls][best]


def fingerprint(graph: Graph, nodes: Iterable[Node]) -> str:
    """What the time of these nodes depends on: operators, shapes and wiring, but no values."""
    position = {node: index for index, node in enumerate(sorted(nodes))}

    def describe(node: Node) -> Any:
        if node in position or not is_tensor(node):
            return position.get(node)
        held = constant(node)
        order = ORDER.get(node) if held is None else held.stride()
        return f"{list(map(graph.tuned, shape(node)))} {dtype(node)} {node.op} {order}"

    return "; ".join(
        f"{getattr(node.target, '__name__', '')}{map_arg((node.args, node.kwargs), describe)}"
        for node in position
    )


def runnable(graph: Graph) -> tuple[fx.GraphModule, list[Any]]:
    """The graph, and made-up inputs of the tuned sizes, each in the memory order noted on it."""
    weights = {}
    for node in graph.fx.find_nodes(op="get_attr"):
        node.target = node.name
        weights[node.name] = CONSTANT[node]
    inputs = [made_up(graph, node) for node in graph.inputs]
    return fx.GraphModule(weights, graph.fx), inputs


def made_up(graph: Graph, node: Node) -> Any:
    if not is_tensor(node):
        return graph.tuned(value(node))
    order = ORDER.get(node) or range(rank(node))
    sizes = [graph.tuned(shape(node)[axis]) for axis in order]
    fill = 0.5 if dtype(node).is_floating_point else dtype(node) == torch.bool
    return torch.full(sizes, fill, dtype=dtype(node), device=value(node).device).permute(
        inverse(order)
    )
