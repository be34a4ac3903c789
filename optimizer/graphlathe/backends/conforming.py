"""Fits a flat program to a runtime, so that it gives PyTorch's answer there or none."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from graphlathe.backends import checks
from graphlathe.backends.respellings import RESPELLINGS
from graphlathe.backends.trust import SMALL, Table, Trust
from graphlathe.bundles.flatten import Flat
from graphlathe.bundles.refusals import limit_indices
from graphlathe.errors import Unsupported
from graphlathe.ir.assembly import assemble_flat
from graphlathe.ir.delicacy import magnifier_of, may_make_nan
from graphlathe.ir.functional import stored_tensors
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import (
    arguments,
    constant,
    dtype,
    is_tensor,
    module_path,
    operand,
    short_name,
    tensors_in,
)
from graphlathe.ir.sites import is_step
from graphlathe.ir.tracing import graph_of, trace

# They exist to be exact near zero.
_FOR_SMALL_VALUES = ("log1p", "expm1")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")


@dataclass
class Fitting:
    """What a program needed for a runtime."""

    # Whether all its operators agree on NaN and infinities there.
    exact_at_infinity: bool = True
    respelled: set[str] = field(default_factory=set)
    # Each node with a shield or a check that it got. These do no harm on another runtime.
    guarded: set[tuple[str, str]] = field(default_factory=set)

    @property
    def changes(self) -> bool:
        return bool(self.respelled or self.guarded)

    def covers(self, other: "Fitting") -> bool:
        return self.respelled == other.respelled and self.guarded >= other.guarded


def conform(flat: Flat, table: Table) -> Fitting:
    """Change `flat` in place. Raises `Unsupported` if an operator keeps the runtime out."""
    program, fitting = flat.program, Fitting()
    limit_indices(flat)
    stored, specs = stored_tensors(program), program.graph_signature.input_specs
    inputs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    known = {node: stored[spec.target] for node, spec in inputs if spec.target}
    flags: dict[str, list[Node]] = {}
    for module in program.graph_module.modules():
        assert isinstance(module, GraphModule)
        graph, fixed = graph_of(module), set(known)
        # Judged on the graph as it came, since the changes would hide its chains.
        plans = []
        for node in graph.nodes:
            if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
                fixed.add(node)
            if node.op == "call_function":
                plans.append(
                    (node, _plan(node, table, fixed, known), checks.needed(node, table, fixed))
                )
        for node, change, needed in plans:
            if needed and module is not program.graph_module:
                raise Unsupported(f"{needed[0].message} cannot be checked inside control flow")
            if change is _respell:
                fitting.respelled.add(node.name)
            elif table.trust(node) in (Trust.FINITE, Trust.ROUGH):
                fitting.exact_at_infinity = False
            guards = [check.message for check in needed] + ["shield"] * (change is _shield)
            fitting.guarded |= {(node.name, guard) for guard in guards}
            with graph.before(node):
                for check in needed:
                    flags.setdefault(check.message, []).append(check.insert(graph, node))
                if change:
                    change(graph, node)
        module.recompile()
    if flags:
        _return_flags(flat, flags)
    if fitting.changes:
        held = [spec for spec in specs if spec.target]
        flat.program = assemble_flat(
            program.graph_module, held, program, example_inputs=program.example_inputs
        )
    return fitting


def doubt(node: Node, table: Table) -> str | None:
    """Why a node of an `ir` graph, as it stands, could give another answer on the runtime."""
    fixed = {x for x in node.all_input_nodes if x.op == "get_attr"}
    try:
        change = _plan(
            node, table, fixed, {x: held for x in fixed if (held := constant(x)) is not None}
        )
    except Unsupported as reason:
        return str(reason)
    if needed := checks.needed(node, table, fixed):
        return f"it would not notice if {needed[0].message}"
    return change and "its answer would differ from PyTorch's for some values"


def _plan(
    node: Node, table: Table, fixed: set[Node], known: dict[Node, Tensor]
) -> Callable[[Graph, Node], None] | None:
    trust = table.trust(node)
    if trust is Trust.OUT:
        raise Unsupported(table.why(node) + _where(node))
    if table.integer_bits < 64 or trust is Trust.SMALL:
        _refuse_large_constants(node, known, SMALL if trust is Trust.SMALL else 2**31)
    if short_name(node) == "scaled_dot_product_attention":
        # Exporters give a query with no key the mean. The check covers a mask that never changes.
        mask = arguments(node)["attn_mask"]
        return _respell if mask and mask not in fixed and table.can_respell(node) else None
    if trust is Trust.RESPELLED:
        return _respell
    magnifier = magnifier_of(node) if _is_float(node) and node not in fixed else None
    if trust in (Trust.FINITE, Trust.ROUGH):
        if trust is Trust.ROUGH and short_name(node) in _FOR_SMALL_VALUES:
            if not table.can_respell(node):
                raise Unsupported(table.why(node) + _where(node))
            return _respell
        magnified = trust is Trust.ROUGH and magnifier
        if (magnified or any(map(may_make_nan, node.all_input_nodes))) and table.can_respell(node):
            return _respell
        if magnified and magnifier and not is_step(magnifier):
            raise Unsupported(
                f"{table.why(node)}, which {short_name(magnifier)} would magnify{_where(node)}"
            )
    if short_name(node) not in _ARITHMETIC or not _is_float(node) or node in fixed:
        return None
    if magnifier and short_name(node) == "div" and _is_fixed(operand(node, 1), fixed):
        return None if table.divides_exactly else _shield
    risky = magnifier or any(_is_easily_lost(node, x, known) for x in node.args[:2])
    return _shield if table.regroups and risky else None


def _is_float(node: Node) -> bool:
    return is_tensor(node) and dtype(node).is_floating_point


def _is_fixed(given: Any, fixed: set[Node]) -> bool:
    return not isinstance(given, Node) or given in fixed


def _is_easily_lost(node: Node, given: Any, known: dict[Node, Tensor]) -> bool:
    """A guard against zero, or a centre that cancels digits once it is multiplied out."""
    held = known.get(given) if isinstance(given, Node) else given
    if held is None or short_name(node) in ("mul", "div") or not torch.as_tensor(held).numel():
        return False
    largest = float(torch.as_tensor(held, dtype=torch.float64).abs().max())
    return 0 < largest < 1e-4 or (256 < largest < 1e9 and largest != 1e4)


def _refuse_large_constants(node: Node, known: dict[Node, Tensor], limit: int) -> None:
    if not any(not x.is_floating_point() for x in tensors_in(node)) or short_name(node).startswith(
        "slice"
    ):
        return
    for given in (*node.args, *node.kwargs.values()):
        held = known.get(given) if isinstance(given, Node) else given
        if isinstance(held, Tensor) and held.numel() and not held.is_floating_point():
            held = int(held.long().abs().max())
        if isinstance(held, int) and abs(held) >= limit:
            raise Unsupported(f"{short_name(node)} is not exact there for {held}{_where(node)}")


def _where(node: Node) -> str:
    return f" (in {module_path(node)})" if module_path(node) else ""


def _replace(graph: Graph, node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    graph.erase(node)


def _respell(graph: Graph, node: Node) -> None:
    spelling = RESPELLINGS[short_name(node)]
    # Torch would break attention up while it is traced.
    if short_name(node) == "scaled_dot_product_attention":
        whole = graph.again(node)
        _replace(graph, node, trace(graph, spelling, whole, arguments(node)["attn_mask"]))
    else:
        _replace(graph, node, trace(graph, spelling, node.target, *node.args, **node.kwargs))


def _shield(graph: Graph, node: Node) -> None:
    """Hide an operation from algebra: each value passes a choice that changes no number."""

    def shielded(*args: Any, **kwargs: Any) -> Tensor:
        if short_name(node) == "div":
            result = RESPELLINGS["div"](None, *args, **kwargs)
        else:
            result = node.target(*map(_opaque, args), **kwargs)  # type: ignore[operator]
        return _opaque(result)

    _replace(graph, node, trace(graph, shielded, *node.args, **node.kwargs))


def _opaque(x: Any) -> Any:
    return (
        torch.where(x != x, math.nan, x) if isinstance(x, Tensor) and x.is_floating_point() else x
    )


def _return_flags(flat: Flat, flags: dict[str, list[Node]]) -> None:
    program = flat.program
    graph = graph_of(program.graph_module)

    def stacked(groups: list[list[Tensor]]) -> Tensor:
        return torch.cat([reduce(operator.or_, group).reshape(1) for group in groups])

    with graph.before(graph.output):
        graph.output.args = ((*operand(graph.output), trace(graph, stacked, [*flags.values()])),)
    program.graph_module.recompile()
    flat.signature.checks = list(flags)
