"""The split section of a report as tables."""

from graphlathe.display.tables import Row, Table
from graphlathe.partition_report import SplitReport


def split_tables(split: SplitReport | None) -> list[Table]:
    if split is None:
        return []
    return [Table("Split", {"Accelerator": "code"}, [Row([split.accelerator])])]
