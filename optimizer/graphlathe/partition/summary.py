"""Describes a plan for the report."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from torch.fx import Node

from graphlathe import report as report
from graphlathe.ir.cost import flops
from graphlathe.ir.nodes import module_path, operator_name, value
from graphlathe.partition.flow import is_number
from graphlathe.partition.pieces import Part
from graphlathe.partition.plan import INPUTS, Plan, counted

# Each is a whole new plan, so only those that hold the most work are tried.
_MOST_CANDIDATES = 20


def summarize(accelerator: str, plan: Plan, parts: Sequence[Part]) -> report.SplitReport:
    graph = plan.flow.graph
    partitions = [
        report.Partition(
            name=part.piece.name,
            side="accelerator" if part.piece.accelerated else "fallback",
            nodes=len(counted(part.piece.nodes)),
            flops=_flops(plan, part.piece.nodes),
            weight_bytes=sum(map(graph.bytes, part.weights)),
        )
        for part in parts
    ]
    covered = [partition for partition in partitions if partition.side == "accelerator"]
    crossing = defaultdict(list)
    for tensor, source, target in plan.crossings():
        crossing[source, target].append(plan.flow.bytes[tensor])
    return report.SplitReport(
        accelerator=accelerator,
        nodes=report.Share(
            covered=sum(each.nodes for each in covered), total=sum(p.nodes for p in partitions)
        ),
        flops=report.Share(
            covered=sum(each.flops for each in covered), total=sum(p.flops for p in partitions)
        ),
        partitions=partitions,
        boundary_bytes=sum(map(sum, crossing.values())),
        boundaries=[
            report.Boundary(source=source, target=target, tensors=len(sizes), bytes=sum(sizes))
            for (source, target), sizes in crossing.items()
        ],
        fallbacks=[
            report.Fallback(
                node=node.name,
                operator=operator_name(node),
                module=module_path(node),
                reason=plan.reasons[node],
                flops=flops(graph, node),
            )
            for node in counted(plan.flow.operators)
            if node in plan.reasons
        ],
        non_tensors=[item for part in parts for item in _non_tensors(plan, part)],
    )


def _flops(plan: Plan, nodes: Sequence[Node]) -> int:
    return sum(flops(plan.flow.graph, node) for node in nodes)


def _non_tensors(plan: Plan, part: Part) -> list[report.NonTensor]:
    """The sizes that an accelerated piece reads, and any that are handed to it as numbers."""
    if not part.piece.accelerated:
        return []
    inside = set(part.piece.nodes)
    read = {x: None for node in part.piece.nodes for x in node.all_input_nodes if x not in inside}
    found = [(x.name, type(value(x)).__name__, "recomputed") for x in filter(is_number, read)]
    found += [(name, "SymInt", "passed") for name, size in part.sizes.items() if size.as_number]
    return [
        report.NonTensor.model_validate(
            {
                "node": name,
                "type": kind,
                "source": INPUTS,
                "target": part.piece.name,
                "handling": how,
            }
        )
        for name, kind, how in found
    ]


def missing_operators(
    plan: Plan, refused: Mapping[Node, str], plan_for: Callable[[dict[Node, str]], Plan]
) -> list[report.MissingOperator]:
    """Plans the split again with each refused operator accepted."""
    by_name = defaultdict(list)
    for node in counted(refused):
        by_name[operator_name(node)].append(node)
    weighty = sorted(by_name, key=lambda name: (-_flops(plan, by_name[name]), -len(by_name[name])))
    count, crossing = plan.accelerated_count(), plan.boundary_bytes()
    gains = []
    for name in weighty[:_MOST_CANDIDATES]:
        accepted = {item for node in by_name[name] for item in (node, *node.users)}
        accepted = {*by_name[name], *(accepted - set(counted(accepted)))}
        other = plan_for({node: why for node, why in refused.items() if node not in accepted})
        moved = [node for node in plan.reasons if node not in other.reasons]
        gains.append(
            report.MissingOperator(
                operator=name,
                nodes=len(counted(moved)),
                flops=_flops(plan, moved),
                partitions_saved=count - other.accelerated_count(),
                bytes_saved=crossing - other.boundary_bytes(),
            )
        )

    total = max(1, _flops(plan, plan.flow.operators))

    def gain(item: report.MissingOperator) -> tuple[float, int]:
        shares = item.flops / total + item.partitions_saved / max(1, count)
        return shares + item.bytes_saved / max(1, crossing), item.nodes

    return sorted(gains, key=gain, reverse=True)
