"""Time per module, rolled up the module tree."""

from collections import defaultdict
from dataclasses import dataclass, field

from graphlathe.display import units
from graphlathe.report import ModuleTime

_DEEPEST = 12
_MOST_CHILDREN = 60


@dataclass
class Branch:
    name: str
    before_ms: float = 0
    after_ms: float = 0
    children: list["Branch"] = field(default_factory=list)


def _branch(name: str, times: list[tuple[list[str], ModuleTime]]) -> Branch:
    """The branch that holds `times`, each with its path below the branch."""
    below: dict[str, list[tuple[list[str], ModuleTime]]] = {}
    for path, time in times:
        below.setdefault(path[0] if path else "", []).append((path[1:], time))
    own = below.pop("", [])
    if not own and len(below) == 1:
        [(child, rest)] = below.items()
        return _branch(f"{name}.{child}".lstrip("."), rest)
    # A bare index says little, so it keeps its container's name.
    prefix = f"{name.rpartition('.')[2]}." if name else ""
    children = [_branch(prefix * child.isdigit() + child, rest) for child, rest in below.items()]
    if own and children:
        children.append(_branch("(own operators)", [([], time) for _, time in own]))
    children.sort(key=lambda child: (-child.after_ms, -child.before_ms))
    if len(rest_of_them := children[_MOST_CHILDREN:]) > 1:
        children[_MOST_CHILDREN:] = [
            Branch(
                f"({len(rest_of_them)} more)",
                sum(child.before_ms for child in rest_of_them),
                sum(child.after_ms for child in rest_of_them),
            )
        ]
    before, after = sum(t.before_ms for _, t in times), sum(t.after_ms for _, t in times)
    return Branch(name, before, after, children)


def module_tree(times: list[ModuleTime]) -> Branch:
    """Each branch includes its children, which are sorted by what is slowest now."""
    return _branch("", [(t.module.split(".", _DEEPEST) if t.module else [], t) for t in times])


def spelled_times(times: list[ModuleTime], side: str) -> dict[str, str]:
    """For each module's path, its time `before` or `after`, children included."""
    totals: dict[str, float] = defaultdict(float)
    for time in filter(lambda time: time.module, times):
        names = time.module.split(".", _DEEPEST)
        for depth in range(len(names)):
            totals[".".join(names[: depth + 1])] += getattr(time, f"{side}_ms")
    return {path: units.milliseconds(total) for path, total in totals.items()}
