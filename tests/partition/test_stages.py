"""The partitioner on random graphs."""

import itertools
import random

import pytest

from benchmarks.partition import peer_plan, random_graph
from graphlathe.partition import stages
from graphlathe.partition.flow import Flow
from graphlathe.partition.plan import split
from graphlathe.partition.stages import Net, assign_stages


def test_never_more_partitions_or_bytes_than_torch():
    fewer_bytes = 0
    for seed in range(90):
        graph, refused = random_graph([12, 30, 60][seed % 3], seed, [0.1, 0.25][seed % 2])
        ours = split(Flow(graph), refused)
        done = set(graph.inputs)
        for piece in ours.pieces:
            for node in piece.nodes:
                assert done.issuperset(node.all_input_nodes)
                assert piece.accelerated == (node not in refused)
                done.add(node)
        assert len(done) == len(graph.nodes) - 1
        peer = peer_plan(ours)
        assert ours.accelerated_count() <= peer.accelerated_count()
        assert ours.boundary_bytes() <= peer.boundary_bytes()
        fewer_bytes += ours.boundary_bytes() < peer.boundary_bytes()
    assert fewer_bytes > 30


def test_with_two_partitions_the_cut_is_the_smallest_there_is():
    checked = 0
    for seed in range(200):
        rng = random.Random(seed)
        accelerated = [rng.random() < 0.8 for _ in range(9)]
        before = [rng.sample(range(unit), min(unit, rng.randint(0, 2))) for unit in range(9)]
        readers = [[u, *(v for v in range(9) if u in before[v])] for u in range(9)]
        # Past 2**31, where SciPy's capacities would wrap around.
        nets = [Net(rng.randint(1, 99) << 30, [u for u in us if accelerated[u]]) for us in readers]

        def cost(assigned, nets=nets):
            return sum(net.bytes * len({assigned[unit] for unit in net.units}) for net in nets)

        found = assign_stages(accelerated, before, nets)
        if {stage for stage in found if stage % 2} == {1, 3}:
            choices = itertools.product(*((1, 3) if on else (0, 2, 4) for on in accelerated))
            valid = (c for c in choices if all(c[s] <= c[u] for u in range(9) for s in before[u]))
            assert cost(found) == min(map(cost, valid))
            checked += 1
    assert checked > 30


@pytest.mark.parametrize("shared_input", [False, True])
def test_work_grows_linearly_when_many_units_wait(monkeypatch, shared_input):
    """Each layer of a long chain reads a mask of its own, which could be made at any time."""
    layers, examined = 300, []
    cheapest = stages.cheapest
    monkeypatch.setattr(stages, "cheapest", lambda n, t: examined.append(n) or cheapest(n, t))
    accelerated, before, nets = [], [], []
    for layer in range(layers):
        mask = 3 * layer
        accelerated += [True, True, False]
        before += [[], [mask, *([mask - 1] if layer else [])], [mask + 1]]
        nets.append(Net(100, [mask, mask + 1]))
    if shared_input:
        nets.append(Net(1, list(range(0, 3 * layers, 3))))
    assigned = assign_stages(accelerated, before, nets)
    assert assigned[0::3] == assigned[1::3]
    assert sum(examined) < 10 * layers
