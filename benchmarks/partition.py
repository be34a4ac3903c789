"""Partitioning against torch's `CapabilityBasedPartitioner`, and fusion groups against a .pt2.

    python -m benchmarks.partition [--only splits|scale|fusion] [--seeds N] [--nodes N] [MODEL ...]

`splits` counts and checks, and times nothing. Both partitioners get the same graph and the same
supported nodes. A tensor counts once for each other place that reads it; the CPU is one place.
"""

import argparse
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import ZOO, exported
from graphlathe.archive.reader import read
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten
from graphlathe.jobs.splitting import accelerate
from graphlathe.partition.flow import Flow
from graphlathe.partition.names import name_of
from graphlathe.partition.plan import Piece, Plan, split
from graphlathe.support.torch_private import FakeTensorMode, OpOverload
from graphlathe.timing.measure import interleave, paired
from tests.hard_cases import CASES

PEER_SECONDS = 15


def peer_plan(ours: Plan, **settings: bool) -> Plan:
    """torch's partitions of the same nodes, in a form that can be counted like ours."""
    supported = {node for piece in ours.pieces if piece.accelerated for node in piece.nodes}
    holder = nn.Module()
    holder.graph = ours.flow.graph.fx
    support = create_op_support(lambda modules, node: node in supported or node in ours.flow.sizes)
    partitioner = CapabilityBasedPartitioner(holder, support, True, **settings)
    operators = ([n for n in p.nodes if n in supported] for p in partitioner.propose_partitions())
    pieces = [Piece(f"peer_{index}", True, nodes) for index, nodes in enumerate(operators) if nodes]
    rest = [node for node in ours.flow.operators if node not in supported]
    return Plan(ours.flow, [*pieces, Piece("cpu", False, rest)])


def random_unsupported(program: torch.export.ExportedProgram, seed: int) -> list[str]:
    calls = (node.target for node in program.graph.nodes)
    names = sorted({name_of(target) for target in calls if isinstance(target, OpOverload)})
    rng = random.Random(seed)
    return rng.sample(names, rng.randint(1, max(1, len(names) // 3)))


def random_graph(count: int, seed: int, refused_share: float) -> tuple[Graph, dict]:
    """Mostly a chain, with skips and branches, and tensors of many sizes."""
    rng, graph = random.Random(seed), Graph(FakeTensorMode(), {})
    values = [graph.fake_like(torch.empty(2**power, device="meta")) for power in range(8, 16)]
    nodes = [graph.fx.placeholder("x")]
    nodes[0].meta["val"] = values[0]
    for _ in range(count):
        back = [min(len(nodes), 1 + int(rng.expovariate(rate))) for rate in (1, 0.15)]
        sources = [nodes[-steps] for steps in back[: rng.randint(1, 2)]]
        nodes.append(graph.call(aten.cat.default, sources, val=rng.choice(values)))
    graph.fx.output([node for node in nodes if not node.users])
    return graph, {node: "chosen" for node in nodes[1:] if rng.random() < refused_share}


def compare_splits(models: list[str], seeds: int) -> None:
    print_columns(["Model", "Seed", "Unsupported", "Partitions", "torch", "KiB", "torch", "Error"])
    programs = {name: partial(lambda name: read(exported(name)).program, name) for name in ZOO}
    for name, build in CASES.items():
        programs[name] = partial(_export_case, build)
    runs = worse = better = 0
    for name in models or programs:
        program = programs[name]()
        for seed in range(seeds):
            unsupported = random_unsupported(program, seed)
            with mock.patch.object(accelerate, "summarize", wraps=accelerate.summarize) as spy:
                report = graphlathe.optimize(
                    program, unsupported=unsupported, tuning_seconds=0
                ).report
            ours = spy.call_args.args[1]
            peer = peer_plan(ours)
            counts = ours.accelerated_count(), peer.accelerated_count()
            crossing = ours.boundary_bytes(), peer.boundary_bytes()
            runs += 1
            worse += counts[0] > counts[1] or crossing[0] > crossing[1]
            better += counts[0] < counts[1] or crossing[0] < crossing[1]
            listed = ", ".join(each.removeprefix("aten.") for each in unsupported)
            sizes = [f"{amount / 1024:,.1f}" for amount in crossing]
            print_row([name, seed, listed, *counts, *sizes, f"{report.verification.max_error:.1e}"])
    print(f"\nAll {runs} splits match the upload. Above torch's: {worse}. Below: {better}.\n")


def _export_case(build: Callable) -> torch.export.ExportedProgram:
    module, args, kwargs, dynamic = build()
    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)


def compare_scale(most: int) -> None:
    print_columns(["Nodes", "Unsupported", "Ours (s)", "torch (s)", "Ratio", "torch's settings"])
    # Its fastest setting merges only neighbours, and so leaves more partitions. It is new in 2.14.
    quick = "skip_horizontal_fusion" in CapabilityBasedPartitioner.__init__.__code__.co_varnames
    for count, share in ((most // 10, 0.1), (most, 0.001), (most, 0.1)):
        graph, refused = random_graph(count, 0, share)
        start = time.perf_counter()
        ours = split(Flow(graph), refused)
        own = time.perf_counter() - start
        for settings in [{}] + [{"skip_horizontal_fusion": True}] * quick:
            seconds = _seconds(partial(peer_plan, ours, **settings))
            bound = "over " * (seconds >= PEER_SECONDS)
            figures = f"{own:.2f}", f"{bound}{seconds:.2f}", f"{bound}{seconds / own:,.0f}x"
            print_row([count, f"{share:.1%}", *figures, ", ".join(settings) or "default"])
    print()


def _seconds(work: Callable[[], object]) -> float:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    start = time.perf_counter()
    signal.alarm(PEER_SECONDS)
    with suppress(TimeoutError):
        work()
    signal.alarm(0)
    return time.perf_counter() - start


class Block(nn.Module):
    """A gated block with its norm and activation written out, as model code often has them.

    It ends with a sparse product, which AOTInductor cannot run.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width) + 0.5)
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down, self.router = nn.Linear(4 * width, width), nn.Linear(width, 4)
        self.experts = nn.Parameter(torch.randn(4, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale
        gate = self.gate(y)
        gate = 30 * torch.tanh(gate / 30)
        x = x + self.down(gate * torch.sigmoid(1.702 * gate) * (self.up(y) + 1))
        return x + torch.sparse.mm(self.router(y).relu().to_sparse(), self.experts)


def compare_fusion(tokens: int) -> None:
    torch.manual_seed(0)
    x = torch.randn(tokens, 128)
    program = torch.export.export(nn.Sequential(*(Block(128) for _ in range(4))).eval(), (x,))
    plain, fused = (graphlathe.optimize(program, format=name) for name in ("pt2", "fastest"))
    whole = [each for each in fused.report.candidates if each.runtime == "aoti"]
    assert all(each.failure for each in whole), "this torch compiles the model whole"
    print(f"AOTInductor on the whole model: {whole[0].failure[:120]}\n")
    (grouped,) = (each for each in fused.report.candidates if each.runtime == "fuser")
    assert not grouped.failure, grouped.failure
    if not grouped.delivered:
        print(f"`fastest` chose {fused.report.format}, not fusion groups.\n")
        fused = graphlathe.optimize(program, accelerator="fuser")
    calls = [partial(result.module(), x) for result in (plain, fused)]
    timing = paired(*interleave(calls, seconds=5))
    groups = fused.report.split.groups
    print_columns(["Model", "Groups", "Kernels", ".pt2 (ms)", "Groups (ms)", "Ratio", "Interval"])
    print_row(
        [
            f"4 gated blocks with a sparse product, {tokens} tokens",
            len(groups),
            len({group.kernel for group in groups} - {""}),
            *(f"{side.median_ms:.2f}" for side in (timing.before, timing.after)),
            f"{timing.speedup:.2f}x",
            "{:.2f} to {:.2f}".format(*timing.interval),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--only", choices=["splits", "scale", "fusion"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=2048)
    given = parser.parse_args()
    print_header()
    if given.only in (None, "splits"):
        compare_splits(given.models, given.seeds)
    if given.only in (None, "scale"):
        compare_scale(given.nodes)
    if given.only in (None, "fusion"):
        compare_fusion(given.tokens)


if __name__ == "__main__":
    main()
