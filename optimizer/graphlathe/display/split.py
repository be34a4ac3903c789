"""The split section of a report as tables."""

from collections.abc import Iterable

from graphlathe.display import units
from graphlathe.display.tables import Kind, Row, Table
from graphlathe.report import Share, SplitReport


def _table(title: str, columns: dict[str, Kind], rows: Iterable[list[str]]) -> Table:
    return Table(title, columns, [Row(cells) for cells in rows])


def _percent(share: Share) -> str:
    # Rounded down, so that 100% means that nothing falls back.
    return f"{1000 * share.covered // share.total / 10 if share.total else 100:g}%"


def _partitions(split: SplitReport) -> Table:
    rows = [
        Row(
            [
                p.name,
                p.side,
                units.count(p.nodes),
                units.size(p.weight_bytes),
                units.flops(p.flops),
            ],
            bar=p.flops,
            emphasized=p.side == "accelerator",
        )
        for p in split.partitions
    ]
    caption = (
        f"{split.accelerator} takes {_percent(split.nodes)} of the nodes "
        f"({split.nodes.covered:,} of {split.nodes.total:,}) and {_percent(split.flops)} of the "
        f"FLOPs. {units.size(split.boundary_bytes)} cross between "
        f"{units.plural(len(rows), 'partition')}."
    )
    columns: dict[str, Kind] = {"Partition": "code", "Side": "text"}
    columns |= dict.fromkeys(["Nodes", "Weights", "FLOPs"], "number")
    return Table("Split", columns, rows, caption)


def _missing_operators(split: SplitReport) -> Table:
    figures: dict[str, Kind]
    figures = dict.fromkeys(["Nodes", "FLOPs", "Partitions saved", "Bytes saved"], "number")
    rows = (
        [
            missing.operator,
            units.count(missing.nodes),
            units.flops(missing.flops),
            units.count(missing.partitions_saved),
            units.size(missing.bytes_saved),
        ]
        for missing in split.missing_operators
    )
    return _table("Operators that would gain most", {"Operator": "code", **figures}, rows)


def split_tables(split: SplitReport | None) -> list[Table]:
    if split is None:
        return []
    return [
        _partitions(split),
        _table(
            "Fusion groups",
            {
                "Group": "code",
                "Kind": "text",
                "Module": "code",
                "Operators": "code",
                "Traffic saved": "number",
            },
            (
                [
                    group.name,
                    group.kind,
                    units.module(group.module),
                    ", ".join(group.operators),
                    units.size(group.bytes_saved),
                ]
                for group in split.groups
            ),
        ),
        _table(
            "Falls back to PyTorch",
            {"Operator": "code", "Module": "code", "Reason": "text", "FLOPs": "number"},
            (
                [node.operator, units.module(node.module), node.reason, units.flops(node.flops)]
                for node in sorted(split.fallbacks, key=lambda node: -node.flops)
            ),
        ),
        _missing_operators(split),
        _table(
            "Boundaries",
            {"From": "code", "To": "code", "Tensors": "number", "Bytes": "number"},
            (
                [edge.source, edge.target, units.count(edge.tensors), units.size(edge.bytes)]
                for edge in sorted(split.boundaries, key=lambda edge: -edge.bytes)
            ),
        ),
        _table(
            "Other values at boundaries",
            {"Value": "code", "Type": "code", "From": "code", "To": "code", "Handling": "text"},
            ([v.node, v.type, v.source, v.target, v.handling] for v in split.non_tensors),
        ),
        _table(
            "Decomposed to be supported",
            {"Operator": "code", "Module": "code", "Into": "code"},
            ([d.operator, units.module(d.module), ", ".join(d.into)] for d in split.decompositions),
        ),
    ]
