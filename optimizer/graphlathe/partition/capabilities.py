"""Whether an accelerator runs a node, and if not, why."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.errors import InvalidOptions
from graphlathe.ir.marks import FIXED, KEPT, MODULE
from graphlathe.ir.nodes import all_nodes, arguments, is_tensor, parameters, tensors_in
from graphlathe.partition import names
from graphlathe.profile import ArgumentLimit, OperatorLimits, Profile
from graphlathe.support.torch_private import OpOverload
from graphlathe.support.wording import suggestion

# The passes respell these. Where a profile has one but not its new spelling, it is left alone.
_RESPELLED = {
    **dict.fromkeys(("aten.split", "aten.split_with_sizes"), "aten.slice"),
    **dict.fromkeys(("aten.transpose", "aten.t"), "aten.permute"),
    **dict.fromkeys(("aten.squeeze", "aten.unsqueeze"), "aten.reshape"),
    "aten.unbind": "aten.select",
    "aten.pad": "aten.constant_pad_nd",
}


def inner_nodes(node: Node) -> Iterator[Node]:
    """The operators in the branches or the body of a control-flow node."""
    for source in node.all_input_nodes:
        if source in MODULE:
            yield from (x for x in all_nodes(MODULE[source]) if x.op == "call_function")


def _module_paths(node: Node) -> Iterator[str]:
    """Each module that the node lies in, with containers such as a ModuleList."""
    for path, _ in (node.meta.get("nn_module_stack") or {}).values():
        while path:
            yield path
            path = path.rpartition(".")[0]


class Forced:
    """The operators and modules that the user sends to the CPU."""

    def __init__(self, entries: Iterable[str], program: ExportedProgram) -> None:
        graphs = [module.graph for module in program.graph_module.modules()]
        nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
        paths = {path for node in nodes for path in _module_paths(node)}
        paths |= {call.fqn for call in program.module_call_graph if call.fqn}
        self.modules: set[str] = set()
        self.operators: set[str] = set()
        for entry in map(str.strip, entries):
            if entry in paths:
                self.modules.add(entry)
            elif names.packet_of(name := names.normal(entry)):
                self.operators.add(name)
            else:
                raise InvalidOptions(
                    f"unsupported: {entry!r} is neither an operator nor a module of this program; "
                    + names.unknown(entry, sorted(paths))
                )
        self._graph = program.graph
        self._claimed: dict[str, str] = {}
        self._called = {name for node in nodes for name in _names_and_origins(node)}

    def claims(self, node: Node) -> bool:
        """For the nodes of the program itself, before any pass. Theirs keep their names."""
        if (reason := self._why(node, _names_and_origins(node))) and node.graph is self._graph:
            self._claimed[node.name] = reason
        return reason is not None

    def reason(self, node: Node) -> str | None:
        claimed = self._claimed.get(node.name) if node in KEPT else None
        return claimed or self._why(node, names.names_of(node))

    def by_operator(self, node: Node) -> str | None:
        name = names.name_of(node.target)
        return f"{name} is marked unsupported" if name in self.operators else None

    def notes(self) -> list[str]:
        absent = sorted(self.operators - self._called)
        return [f"{name} is marked unsupported, but the program never calls it." for name in absent]

    def _why(self, node: Node, known_as: Iterable[str]) -> str | None:
        if named := self.operators.intersection(known_as):
            return f"{min(named)} is marked unsupported"
        if self.modules and (inside := self.modules.intersection(_module_paths(node))):
            return f"the module {min(inside)} is marked unsupported"
        return None


def _names_and_origins(node: Node) -> list[str]:
    """Tracing breaks some operators up, and records where each part came from."""
    origins = (str(source.target) for source in node.meta.get("from_node") or ())
    return [*names.names_of(node), *(names.name_of(origin) for origin in origins if origin)]


class Capabilities:
    """A profile, checked against the operators that torch knows."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        listed = profile.operators
        self.operators = None if listed is None else set(self._resolve("operators", listed))
        self.unsupported = set(self._resolve("unsupported", profile.unsupported))
        self.limits: dict[str, list[OperatorLimits]] = {}
        for written, name in zip(
            profile.limits, self._resolve("limits", profile.limits), strict=True
        ):
            self._check_arguments(written, name)
            self.limits.setdefault(name, []).append(profile.limits[written])

    def _resolve(self, place: str, written: Iterable[str]) -> Iterator[str]:
        for index, entry in enumerate(written):
            name = names.normal(entry)
            # A profile serves many programs, so it may name operators that are not loaded here.
            if name.startswith("aten.") and not names.packet_of(name):
                raise InvalidOptions(
                    f"profile {self.profile.name}, {place}, item {index + 1}: "
                    f"{entry!r} is not an operator; {names.unknown(entry)}"
                )
            if not name.startswith("aten.") and names.packet_of(f"aten.{name.partition('.')[0]}"):
                name = names.normal(f"aten.{entry}")  # such as `add.Tensor`
            yield name

    def _check_arguments(self, written: str, name: str) -> None:
        packet = names.packet_of(name)
        if not hasattr(packet, "overloads"):
            return
        known = {key for each in packet.overloads() for key in parameters(getattr(packet, each))}
        for argument in self.profile.limits[written].arguments:
            if argument not in known:
                raise InvalidOptions(
                    f"profile {self.profile.name}, limits.{written}.arguments: {name} has no "
                    f"argument {argument!r}; {suggestion(argument, sorted(known))}"
                )

    def has(self, name: str) -> bool:
        return name not in self.unsupported and (self.operators is None or name in self.operators)

    def needs_own_spelling(self, node: Node) -> bool:
        name = names.name_of(node.target)
        return name in _RESPELLED and self.has(name) and not self.has(_RESPELLED[name])

    def refusal(self, node: Node) -> str | None:
        if node.target is operator.getitem:
            return None
        profile, known_as = self.profile, names.names_of(node)
        # A constant pad is a pad, and needs no other spelling to be one.
        listed = self.has(known_as[0]) or (known_as[-1] == "aten.pad" and self.has("aten.pad"))
        if not listed or self.unsupported.intersection(known_as):
            return f"the profile lacks {known_as[0]}"
        limits = [each for name in known_as for each in self.limits.get(name, ())]
        dtypes = next((each.dtypes for each in limits if each.dtypes is not None), profile.dtypes)
        if dtypes is not None or profile.max_rank is not None or not profile.dynamic_shapes:
            for other in (*node.all_input_nodes, node):
                if reason := self._refuse_values(other, dtypes):
                    return reason
        return next(filter(None, (_outside(node, each) for each in limits)), None)

    def _refuse_values(self, node: Node, dtypes: list[str] | None) -> str | None:
        static, max_rank = not self.profile.dynamic_shapes, self.profile.max_rank
        if static and isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat):
            return "it reads a dynamic number"
        for tensor in tensors_in(node):
            dtype = str(tensor.dtype).removeprefix("torch.")
            if dtypes is not None and dtype not in dtypes:
                return f"it has a {dtype} tensor"
            if max_rank is not None and tensor.dim() > max_rank:
                return f"it has a tensor of rank {tensor.dim()}, above {max_rank}"
            if static and not all(isinstance(size, int) for size in tensor.shape):
                return "it has a dynamic shape"
        return None


def _outside(node: Node, limits: OperatorLimits) -> str | None:
    first = next(filter(is_tensor, node.all_input_nodes), None)
    if limits.ranks is not None and first and first.meta["val"].dim() not in limits.ranks:
        return f"its input has rank {first.meta['val'].dim()}, not one of {limits.ranks}"
    given = arguments(node) if isinstance(node.target, OpOverload) else {}
    for name, limit in limits.arguments.items():
        # Operators call their first tensor `self` or `input`, as it happens.
        value = next(iter(given.values()), None) if name in ("self", "input") else given.get(name)
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None and (fault := _fault(item, limit)):
                return f"its {name} {fault}"
    return None


def _fault(value: Any, limit: ArgumentLimit) -> str | None:
    bounded = (limit.min, limit.max, limit.one_of) != (None, None, None)
    if isinstance(value, Node):
        if limit.constant and value not in FIXED and value.op != "get_attr":
            return "depends on the inputs"
        if limit.max_shape is not None and is_tensor(value):
            sizes = value.meta["val"].shape
            for size, most in zip(reversed(sizes), reversed(limit.max_shape), strict=False):
                if not isinstance(size, int) or size > most:
                    return f"has shape {list(sizes)}, past {limit.max_shape}"
        return "is not a fixed number" if bounded else None
    plain = value if isinstance(value, int | float) else str(value).removeprefix("torch.")
    if limit.one_of is not None and plain not in limit.one_of:
        allowed = [f"{item:g}" if isinstance(item, float) else str(item) for item in limit.one_of]
        return f"is {plain}, not {' or '.join(allowed)}"
    if isinstance(plain, int | float):
        if limit.min is not None and plain < limit.min:
            return f"is {plain}, below {limit.min:g}"
        if limit.max is not None and plain > limit.max:
            return f"is {plain}, above {limit.max:g}"
    return None
