"""What runs where, in a split or a native result, as tables."""

from collections.abc import Iterable

from graphlathe.display import units
from graphlathe.display.tables import Kind, Row, Table
from graphlathe.report import Breakdown, Fallback, Report, Share, SplitReport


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


def _fallbacks(nodes: list[Fallback]) -> Table:
    return _table(
        "Falls back to PyTorch",
        {"Operator": "code", "Module": "code", "Reason": "text", "FLOPs": "number"},
        (
            [node.operator, units.module(node.module), node.reason, units.flops(node.flops)]
            for node in sorted(nodes, key=lambda node: -node.flops)
        ),
    )


def _kernels(found: Breakdown) -> Table:
    rows = [
        Row([units.module(x.module), x.name, *map(units.milliseconds, (x.ms, x.floor_ms))], x.ms)
        for x in sorted(found.kernels, key=lambda x: x.floor_ms - x.ms)
    ]
    caption = (
        f"They take {found.share:.0%} of a call. Those furthest from their floor come first. A "
        f"floor is the time of the plain products at {found.peak_flops / 1e9:.0f} GFLOP/s, or of "
        f"reading the weights at {found.peak_bytes / 1e9:.0f} GB/s. Kernels that multiply less "
        "can beat it."
    )
    columns: dict[str, Kind] = {"Module": "code", "Kernel": "text", "Time": "number"}
    return Table("Kernels", columns | {"Floor": "number"}, rows, caption)


def split_tables(report: Report) -> list[Table]:
    if report.breakdown:
        return [_kernels(report.breakdown), _fallbacks(report.breakdown.fallbacks)]
    if (split := report.split) is None:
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
        _fallbacks(split.fallbacks),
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
