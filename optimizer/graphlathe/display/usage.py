"""Python that loads a result, and converts the tensors whose interface was changed."""

import re

from graphlathe.catalog.runtimes import PLAIN
from graphlathe.report import InterfaceChange, Report
from graphlathe.resources import result_name


def usage(report: Report, name: str, path: str | None) -> str:
    """The result is at `path`, or else where a browser would save it. A zip loads as it is."""
    path = path or result_name(name, report.format)
    if report.format == PLAIN:
        imports, loading = (
            {"torch"},
            f"program = torch.export.load({path!r})\nmodel = program.module()",
        )
    else:
        imports, loading = {"graphlathe"}, f"model = graphlathe.load({path!r})"
    if any(change.block for change in report.interface):
        imports |= {"graphlathe.interface"}
    by_tensor: dict[str, list[InterfaceChange]] = {}
    for change in report.interface:
        by_tensor.setdefault(re.sub(r"\W", "_", change.tensor), []).append(change)
    converters = (_converter(tensor, changes) for tensor, changes in by_tensor.items())
    return "\n\n".join(
        ["\n".join(f"import {module}" for module in sorted(imports)), loading, *converters]
    )


def _converter(tensor: str, changes: list[InterfaceChange]) -> str:
    if re.fullmatch(r"output\d+", tensor) and (order := changes[0].permutation):
        undone = tuple(sorted(range(len(order)), key=order.__getitem__))
        head = f"def restore_{tensor}(x):  # Gives that output as the upload did."
        return f"{head}\n    return x.permute{undone}"
    lines = [f"def prepare_{tensor}(x):  # Pass that input through this first."]
    for change in changes:
        if change.permutation:
            lines += [f"x = x.permute{tuple(change.permutation)}.contiguous()"]
        else:
            lines += [f"recipe = {change.model_dump(exclude_none=True)!r}"]
            lines += [
                "x = graphlathe.interface.apply(graphlathe.report.InterfaceChange(**recipe), x)"
            ]
    return "\n    ".join([*lines, "return x"])
