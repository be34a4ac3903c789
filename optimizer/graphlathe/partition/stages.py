"""Orders a two-sided graph into alternating stages: the fewest, with few bytes between them.

Even stages are the host's and odd ones the accelerator's, and no edge leads to an earlier stage,
so there can be no cycle. Any path that leaves the accelerator and returns needs a new partition,
and the path that does so most often sets the number of stages: no split has fewer. What is left
to choose is where the units with slack go. A sweep decides that stage by stage, each time by a
minimum cut between "now" and "later".
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphlathe.rewriting.cut import ALWAYS, NEVER, Term, cheapest

# A tensor with more readers does not draw them all into each cut, which would be quadratic.
_WIDE = 64


@dataclass
class Net:
    """A tensor, and the accelerator's units that write or read it. Each further stage costs."""

    bytes: int
    units: list[int]


def assign_stages(
    accelerated: Sequence[bool], before: Sequence[Sequence[int]], nets: Sequence[Net]
) -> list[int]:
    """The stage of each unit. Units are numbered in topological order; `before` has the edges."""
    count = len(accelerated)
    after: list[list[int]] = [[] for _ in range(count)]
    for unit, sources in enumerate(before):
        for source in sources:
            after[source].append(unit)
    earliest = _earliest(accelerated, before, range(count))
    last = max((stage + stage % 2 for stage in earliest), default=0)
    from_end = _earliest(accelerated, after, reversed(range(count)))
    nets = [net for net in nets if net.bytes and len(net.units) > 1]

    forward = _Sweep(accelerated, before, after, nets).run([last - n for n in from_end], last)
    backward = _Sweep(accelerated, after, before, nets).run([last - n for n in earliest], last)
    stages = min(
        (forward, [last - stage for stage in backward]),
        key=lambda stages: sum(net.bytes * len({stages[u] for u in net.units}) for net in nets),
    )
    # The host's first and last stage join a neighbour, unless the stage between needs them.
    for end, inward, edges in ((0, 1, after), (last, -1, before)):
        units = [unit for unit in range(count) if stages[unit] == end]
        if end + 2 * inward in stages and not any(
            stages[other] == end + inward for unit in units for other in edges[unit]
        ):
            for unit in units:
                stages[unit] += 2 * inward
    return stages


def _earliest(
    accelerated: Sequence[bool], before: Sequence[Sequence[int]], order: Iterable[int]
) -> list[int]:
    stages = [0] * len(accelerated)
    for unit in order:
        stage = max((stages[source] for source in before[unit]), default=0)
        stages[unit] = stage + (stage % 2 != accelerated[unit])
    return stages


class _Sweep:
    def __init__(
        self,
        accelerated: Sequence[bool],
        before: Sequence[Sequence[int]],
        after: Sequence[Sequence[int]],
        nets: Sequence[Net],
    ) -> None:
        self.accelerated, self.before, self.after, self.nets = accelerated, before, after, nets
        self.stages = [-1] * len(accelerated)
        self.blockers = [len(sources) for sources in before]
        # By side, the units that the next stage of that side could take.
        self.ready: tuple[list[int], list[int]] = ([], [])
        self.waiting: set[int] = set()
        self.nets_of: list[list[int]] = [[] for _ in accelerated]
        for index, net in enumerate(nets):
            for unit in net.units:
                self.nets_of[unit].append(index)
        self.unplaced = [len(net.units) for net in nets]
        self.latest_use = [-1] * len(nets)

    def run(self, deadlines: Sequence[int], last: int) -> list[int]:
        due = defaultdict(list)
        for unit, deadline in enumerate(deadlines):
            due[deadline].append(unit)
            if not self.blockers[unit]:
                self.ready[self.accelerated[unit]].append(unit)
        for stage in range(last + 1):
            side = stage % 2
            fresh = self.ready[side]
            for unit in fresh:  # the list grows meanwhile
                self._unblock(unit, side)
            if side:
                self.waiting.update(fresh)
                forced = [unit for unit in due[stage] if unit in self.waiting]
                self._place(forced, stage)
                self._place(self._choose(self._affected([*fresh, *forced]), stage), stage)
            else:
                self._place(fresh, stage)
            fresh.clear()
        return self.stages

    def _unblock(self, unit: int, side: int) -> None:
        for reader in self.after[unit]:
            if self.accelerated[reader] == side:
                self.blockers[reader] -= 1
                if not self.blockers[reader]:
                    self.ready[side].append(reader)

    def _place(self, units: Iterable[int], stage: int) -> None:
        for unit in units:
            self.stages[unit] = stage
            self.waiting.discard(unit)
            self._unblock(unit, 1 - stage % 2)
            for net in self.nets_of[unit]:
                self.unplaced[net] -= 1
                self.latest_use[net] = stage

    def _affected(self, changed: list[int]) -> list[int]:
        """The waiting units whose choice may differ now. The others still prefer to wait."""
        seen, seen_nets = set(changed), set()
        for unit in changed:
            near = list(self.before[unit])
            for net in self.nets_of[unit]:
                if net not in seen_nets and len(self.nets[net].units) <= _WIDE:
                    seen_nets.add(net)
                    near += self.nets[net].units
            for other in near:
                if other in self.waiting and other not in seen:
                    seen.add(other)
                    changed.append(other)
        return sorted(seen & self.waiting)

    def _choose(self, optional: list[int], stage: int) -> list[int]:
        """Those to place now: a net costs once if it is used now, and once if it is used later."""
        vertex = {unit: index for index, unit in enumerate(optional, 2)}
        touching = defaultdict(list)
        for unit in optional:
            for net in self.nets_of[unit]:
                touching[net].append(vertex[unit])
        now, later = [], []
        for net, members in touching.items():
            if self.latest_use[net] != stage:
                now.append(Term(self.nets[net].bytes, [ALWAYS], members))
            if self.unplaced[net] == len(members):
                later.append(Term(self.nets[net].bytes, members, [NEVER]))
        if not now:
            return optional
        forbidden = 2 * sum(term.price for term in now)
        order = [
            Term(forbidden, [vertex[source]], [vertex[unit]])
            for unit in optional
            for source in self.before[unit]
            if source in vertex
        ]
        waits = cheapest(len(optional) + 2, [*now, *later, *order])
        return [unit for unit in optional if vertex[unit] not in waits]
