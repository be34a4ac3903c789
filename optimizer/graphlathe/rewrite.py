"""Rules, and the driver that applies them until none fires.

A rule is a function of the graph and a node whose operator is one of the rule's roots. It returns
None if the pattern is not there, raises `Decline` if it is but must stay, and otherwise builds
the replacement. A rewrite that does not always pay returns a `Trial` instead.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch.fx import Node

from graphlathe.graph import Decline, Graph, is_erased
from graphlathe.nodes import channels_last, is_spatial, is_tensor, module_path, op, rank
from graphlathe.options import Options, Target
from graphlathe.pins import pin_outputs
from graphlathe.report import Event, InterfaceChange, PassReport, Verification
from graphlathe.tuning import Bench, Tuner, fingerprint

Runtime = Literal["torch", "aoti", "onnxruntime", "openvino"]
Replacement = Node | dict[Node, Node]
_MOST_SWEEPS = 12
_UNCHANGED = "unchanged"


@dataclass
class Context:
    """What a pass knows of the job, and where it records what it did."""

    options: Options
    target: Target
    runtime: Runtime = "torch"
    tuner: Tuner | None = None
    bench: type[Bench] = Bench
    # Makes a region of an earlier pass what it would be in the result, for timing.
    finish: Callable[[Graph, "Context"], None] | None = None
    # Checks a variant of the top-level graph against the upload.
    check: Callable[[Graph], Verification] | None = None
    report: PassReport = field(default_factory=lambda: PassReport(name=""))
    interface: list[InterfaceChange] = field(default_factory=list)
    # How often each rule was taken, or left, on the cost model's word alone.
    guesses: Counter[tuple[str, bool]] = field(default_factory=Counter)
    refused: set[tuple[str, Node]] = field(default_factory=set)

    @property
    def eager(self) -> bool:
        """Whether PyTorch runs the result operator by operator, on the device at hand."""
        return self.runtime == "torch" and self.target != "edge"

    @property
    def runs_whole(self) -> bool:
        """Whether it is eager, with no part left for an accelerator to take."""
        return self.eager and self.options.format != "split"

    @property
    def on_openvino(self) -> bool:
        return self.runtime == "openvino" and self.target == "cpu"

    def allows(self, rule: str) -> bool:
        return rule not in self.options.disable

    def forces(self, rule: str) -> bool:
        return rule in self.options.enable or self.report.name in self.options.enable

    def record(self, rule: str, node: Node, detail: str = "") -> None:
        self.report.rewrites.append(Event(rule=rule, module=module_path(node), detail=detail))

    def refuse(self, rule: str, node: Node, reason: str) -> None:
        if (rule, node) not in self.refused:
            self.refused.add((rule, node))
            self.report.refusals.append(Event(rule=rule, module=module_path(node), detail=reason))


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
    name: str
    roots: tuple[Any, ...]
    rewrite: Rewrite


class Rules(list[Rule]):
    """The rules of one module, in the order in which they are tried."""

    def add(self, name: str, *roots: Any) -> Callable[[Rewrite], Rewrite]:
        def register(rewrite: Rewrite) -> Rewrite:
            self.append(Rule(name, roots, rewrite))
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
            if is_erased(node) or not node.users or "site" in node.meta:
                continue
            if any(_attempt(graph, node, rule, context) for rule in by_root.get(op(node), ())):
                pending += reversed(graph.created)
                if (allowance := allowance - 1) < 0:
                    raise AssertionError(f"{context.report.rewrites[-1].rule} does not settle")
        if allowance == before:
            return


def _attempt(graph: Graph, node: Node, rule: Rule, context: Context) -> bool:
    graph.created, detail = [], ""
    try:
        with graph.before(node):
            found = rule.rewrite(graph, node, context)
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
    return fired


def _decide(graph: Graph, node: Node, rule: Rule, trial: Trial, context: Context) -> str:
    forced = context.forces(rule.name)
    chosen = None
    if context.tuner and not (forced and len(trial.versions) == 1):
        inside = set(trial.nodes)
        results = [old for old in sorted(inside) if not inside.issuperset(old.users)]
        images = context.allows("layout") and any(map(_is_channels_last, inside))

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
                outside = given.meta["outside"]
                if outside.op == "placeholder":
                    given.meta["order"] = outside.meta.get("order")
                elif images and is_tensor(given) and rank(given) in (4, 5):
                    given.meta["order"] = channels_last(rank(given))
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
        chosen = context.tuner.choose(key, versions, context.bench)
    if not chosen and not forced and (rule.name, node) not in context.refused:
        context.guesses[rule.name, bool(trial.expected)] += 1
    if chosen == _UNCHANGED:
        raise Decline("timing shows no gain")
    if chosen := chosen or trial.expected or (forced and next(iter(trial.versions))) or None:
        return chosen
    raise Decline("no gain is expected, and it was not timed")


def _is_channels_last(node: Node) -> bool:
    """What the layout pass decided, or before it has run, what it is likely to."""
    return bool(node.meta.get("channels_last", is_spatial(node)))
