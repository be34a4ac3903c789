"""Rules, and the driver that applies them until none fires.

A rule is a function of the graph and a node whose operator is one of the rule's roots. It returns
None if the pattern is not there, raises `Decline` if it is but must stay, and otherwise builds
the replacement. A rewrite that does not always pay returns a `Trial` instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Node

from graphlathe.catalog.rules import Layout, RuleName
from graphlathe.ir.delicacy import magnifier_of
from graphlathe.ir.graph import Decline, Graph, is_erased
from graphlathe.ir.marks import CHANNELS_LAST, ORDER, OUTSIDE, SITE
from graphlathe.ir.nodes import is_spatial, is_tensor, op, operator_name, rank
from graphlathe.ir.pins import pin_outputs
from graphlathe.rewriting.context import Context
from graphlathe.support.strides import channels_last
from graphlathe.timing.tuning import fingerprint

Replacement = Node | dict[Node, Node]
_MOST_SWEEPS = 12
_UNCHANGED = "unchanged"


@dataclass
class Trial:
    """Other ways to compute `nodes`, to be chosen by timing."""

    nodes: Sequence[Node]
    versions: Mapping[str, Callable[[], Replacement]]
    # The cost model's choice, for when nothing can be timed. None leaves the nodes unchanged.
    expected: str | None = None
    # Whether readers will copy results that have gaps, which then counts towards the time.
    dense: bool = False


Rewrite = Callable[[Graph, Node, Context], Replacement | Trial | None]


@dataclass(frozen=True)
class Rule:
    name: RuleName
    roots: tuple[Any, ...]
    rewrite: Rewrite
    # Its result rounds otherwise, even where the original's arithmetic was exact.
    regroups: bool


class Rules(list[Rule]):
    """The rules of one module, in the order in which they are tried."""

    def add(
        self, name: RuleName, *roots: Any, regroups: bool = False
    ) -> Callable[[Rewrite], Rewrite]:
        def register(rewrite: Rewrite) -> Rewrite:
            self.append(Rule(name, roots, rewrite, regroups))
            return rewrite

        return register


def applying(*groups: Iterable[Rule]) -> Callable[[Graph, Context], None]:
    """A pass that applies these rules."""
    return partial(apply_rules, rules=[rule for group in groups for rule in group])


def apply_rules(graph: Graph, context: Context, rules: Iterable[Rule]) -> None:
    by_root = defaultdict(list)
    for rule in rules:
        for root in rule.roots if context.allows(rule.name) else ():
            by_root[root].append(rule)
    allowance = 1000 + 50 * len(graph.fx.nodes)
    for _ in range(_MOST_SWEEPS):
        pending, before = graph.nodes[::-1], allowance
        while pending:
            node = pending.pop()
            if is_erased(node) or not node.users or node in SITE:
                continue
            if any(_attempt(graph, node, rule, context) for rule in by_root.get(op(node), ())):
                pending += reversed(graph.created)
                if (allowance := allowance - 1) < 0:
                    raise AssertionError(f"{context.report.rewrites[-1].rule} does not settle")
        if allowance == before:
            return


def _attempt(graph: Graph, node: Node, rule: Rule, context: Context) -> bool:
    graph.created, detail, held = [], "", graph.weight_bytes
    try:
        with graph.before(node):
            found = rule.rewrite(graph, node, context)
            if found is not None and rule.regroups:
                _refuse_if_delicate(node, found)
            if isinstance(found, Trial):
                detail = _decide(graph, node, rule, found, context)
                found = found.versions[detail]()
    except Decline as reason:
        context.refuse(rule.name, node, str(reason))
        found = None
    if fired := found is not None and found is not node:
        assert found is not None
        context.record(rule.name, node, detail)
        graph.replace(found if isinstance(found, dict) else {node: found})
    graph.prune(graph.created)
    if fired:
        context.growth[rule.name] += graph.weight_bytes - held
    return fired


def _refuse_if_delicate(root: Node, found: Replacement | Trial) -> None:
    for old in found if isinstance(found, dict) else [root]:
        if magnifier := magnifier_of(old):
            raise Decline(f"{operator_name(magnifier)} just ahead would magnify other rounding")


def _decide(graph: Graph, node: Node, rule: Rule, trial: Trial, context: Context) -> str:
    forced = context.forces(rule.name)
    chosen = None
    if context.tuner and context.traits.bench and not (forced and len(trial.versions) == 1):
        inside = set(trial.nodes)
        results = [old for old in sorted(inside) if not inside.issuperset(old.users)]
        images = context.allows(Layout.step()) and any(map(_is_channels_last, inside))

        def region(name: str) -> Graph:
            mark = len(graph.created)
            found = {} if name == _UNCHANGED else trial.versions[name]()
            swaps = found if isinstance(found, dict) else {node: found}
            part = graph.extract(
                [*inside, *graph.created[mark:]], [swaps.get(old, old) for old in results]
            )
            graph.prune(graph.created[mark:])
            del graph.created[mark:]
            part.prune(part.nodes)
            for given in part.inputs:
                outside = OUTSIDE[given]
                if outside.op == "placeholder":
                    ORDER[given] = ORDER.get(outside)
                elif images and is_tensor(given) and rank(given) in (4, 5):
                    ORDER[given] = channels_last(rank(given))
            if trial.dense:
                pin_outputs(part, channels_last if images else range)
            assert context.finish is not None
            context.finish(part, context)
            return part

        # The first wins ties.
        names = [*([] if forced else [_UNCHANGED]), *trial.versions]
        names.sort(key=lambda name: name != trial.expected)
        key = f"{rule.name} {context.options.portable} {images}: {fingerprint(graph, inside)}"
        versions = {name: partial(region, name) for name in names}
        chosen = context.tuner.choose(key, versions, context.traits.bench)
    if not chosen and not forced and (rule.name, node) not in context.refused:
        context.guesses[rule.name, bool(trial.expected)] += 1
    if chosen == _UNCHANGED:
        raise Decline("timing shows no gain")
    if chosen := chosen or trial.expected or (forced and next(iter(trial.versions))) or None:
        return chosen
    raise Decline("no gain is expected, and no timing shows one")


def _is_channels_last(node: Node) -> bool:
    """What the layout pass decided, or before it has run, what it is likely to."""
    return bool(CHANNELS_LAST.get(node, is_spatial(node)))
