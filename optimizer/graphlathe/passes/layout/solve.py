"""The two partitioners. Both set the plans of a problem's frames in place."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, islice

from graphlathe.ir.shapes import moving
from graphlathe.passes.layout.frames import Frame
from graphlathe.passes.layout.problem import RESHAPE_PRICE, Problem, Use, Value
from graphlathe.rewriting.cut import ALWAYS, NEVER, Term, cheapest
from graphlathe.support.strides import Order

_MOST_ROUNDS = 12
# (Whether stored orders spread downstream or needed ones upstream, whether the dearest go first.)
_ROUNDS = [(True, True), (False, True), (True, False), (False, False)]
# An end of a value: its choice, and its order if it keeps its plan and if it switches.
_End = tuple[int, Order, Order]


def greedy(problem: Problem) -> None:
    """One sweep, in which each node takes the order of its largest input."""
    for frame in problem.frames:
        reads = [use for use in problem.uses[frame] if use is not use.value.maker]
        if reads:
            largest = max(reads, key=lambda use: use.value.price)
            frame.plan = largest.plan_for(largest.value.maker.order()) or frame.plan


def min_cut(problem: Problem) -> None:
    """Rounds of one proposal for each node and one cut that picks among them.

    A tensor can lie in many orders and a cut decides between two, so proposals grow from the
    transposes that are left. No round raises the cost.
    """
    idle = 0
    for downstream, dearest_first in islice(cycle(_ROUNDS), _MOST_ROUNDS):
        seeds = []
        for value in problem.values.values():
            stored = value.maker.order()
            if needed := next((o for o in map(Use.order, value.readers) if o != stored), None):
                seeds.append((value, stored if downstream else needed))
        seeds.sort(key=lambda seed: (seed[0].maker.port.frame.must, seed[0].price))
        idle = 0 if improve(problem, reversed(seeds) if dearest_first else seeds) else idle + 1
        if idle == len(_ROUNDS):
            return


def improve(problem: Problem, seeds: Iterable[tuple[Value, Order]]) -> bool:
    """Spread each seed's order as far as it goes, and switch the nodes where that pays."""
    proposals, touched = _propose(problem, seeds)
    choices = {frame: index for index, frame in enumerate(proposals, start=2)}
    terms = [term for value in touched for term in _terms(problem, value, proposals, choices)]
    switched = cheapest(len(choices) + 2, terms)
    for frame, choice in choices.items():
        if choice in switched:
            frame.plan = proposals[frame]
    return bool(switched)


def _propose(
    problem: Problem, seeds: Iterable[tuple[Value, Order]]
) -> tuple[dict[Frame, Order], list[Value]]:
    proposals: dict[Frame, Order] = {}
    seen: dict[Value, None] = {}
    for seed in seeds:
        pending = [seed]
        while pending:
            value, order = pending.pop()
            if value in seen:
                continue
            seen[value] = None
            for end in problem.ends(value):
                frame = end.port.frame
                if frame in proposals or (plan := end.plan_for(order)) in (None, frame.plan):
                    continue
                assert plan is not None
                proposals[frame] = plan
                pending += [(use.value, use.order(plan)) for use in problem.uses[frame]]
    return proposals, list(seen)


def _terms(
    problem: Problem, value: Value, proposals: Mapping[Frame, Order], choices: Mapping[Frame, int]
) -> Iterator[Term]:
    ends = [
        (choices.get(use.port.frame, NEVER), use.order(), use.order(proposals.get(use.port.frame)))
        for use in problem.ends(value)
    ]
    if 1 in value.sizes:
        # Moving only size-1 axes costs a reshape.
        yield from _conversions(RESHAPE_PRICE, ends)
        ends = [(c, moving(old, value.sizes), moving(new, value.sizes)) for c, old, new in ends]
    yield from _conversions(value.price, ends)


def _conversions(price: int, ends: list[_End]) -> Iterator[Term]:
    """Each order is paid for once, if a reader needs it and the maker does not store it.

    A cut cannot price a maker and a reader that trade orders, so those readers count as paying.
    """
    (maker, stored, proposed), *readers = ends
    for order in dict.fromkeys(order for _, *orders in readers for order in orders):
        if stored == order == proposed:
            continue
        if any(old == order == new for _, old, new in readers):
            if order in (stored, proposed):
                yield (
                    Term(price, [maker], [NEVER])
                    if order == stored
                    else Term(price, [ALWAYS], [maker])
                )
            continue
        arriving = [choice for choice, _, new in readers if new == order]
        leaving = [choice for choice, old, _ in readers if old == order]
        yield Term(price, arriving, [maker if order == proposed else NEVER])
        yield Term(price, [maker if order == stored else ALWAYS], leaving)
