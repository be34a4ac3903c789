"""Turns a functional `ExportedProgram` into an editable graph, and back, without tracing."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from graphlathe.ir import calls, nodes
from graphlathe.ir.assembly import assemble, buffer_spec
from graphlathe.ir.canonical import canonicalize
from graphlathe.ir.functional import state_names, stored_tensors
from graphlathe.ir.graph import DEBUG_KEYS, Graph, named_input
from graphlathe.ir.marks import (
    BODY,
    CONSTANT,
    FROZEN,
    KEPT,
    MODULE,
    OPERANDS,
    ORDER,
    OUTPUT_SPECS,
    SITE,
    SPEC,
)
from graphlathe.ir.nodes import aten, constant, is_tensor, operand, tensors_in, value
from graphlathe.ir.pins import NEED_STRIDES, insert_pins, lower_pins
from graphlathe.ir.sites import SITE_KEY, is_site
from graphlathe.report import InterfaceChange
from graphlathe.support import torch_private as private
from graphlathe.support.strides import memory_order
from graphlathe.support.torch_private import is_fake

Keep = Callable[[Node], bool]
_WORTH_SHARING = 4096
_COND = torch.ops.higher_order.cond


@dataclass
class Program:
    """A graph, and what it takes to make an exported program of it again."""

    source: ExportedProgram
    graph: Graph
    interface: list[InterfaceChange] = field(default_factory=list)

    @classmethod
    def open(
        cls, source: ExportedProgram, sizes: Mapping[sympy.Symbol, int], keep: Keep | None = None
    ) -> "Program":
        """`keep` names nodes that must stay exactly as they are."""
        stored, state = stored_tensors(source), set(state_names(source))
        specs = source.graph_signature.input_specs
        known = [
            stored[spec.target].detach() if spec.target and spec.target not in state else None
            for spec in specs
        ]
        mode = private.fake_mode_of([value(node) for node in source.graph.nodes])
        graph = _open(source.graph_module, known, Graph(mode, sizes), keep)
        unknown = [spec for spec, tensor in zip(specs, known, strict=True) if tensor is None]
        for node, spec in zip(graph.inputs, unknown, strict=True):
            SPEC[node] = spec
        OUTPUT_SPECS[graph.output] = source.graph_signature.output_specs
        return cls(source, graph)

    def lowered(self) -> Graph:
        """A copy in nothing but real operators."""
        graph = self.graph.copy()
        for part in graph.with_bodies():
            lower_pins(part)
        return graph

    def export(self, graph: Graph | None = None, strip_source: bool = False) -> ExportedProgram:
        """Make a program of `graph`, which comes from `lowered` and is used up."""
        graph = graph or self.lowered()
        _lift_from_bodies(graph)
        _share_equal_constants(graph)
        weights = _constants(graph)
        # Torch wants stored tensors ahead of the user's inputs.
        given = sorted(graph.inputs, key=lambda node: SPEC[node].target is None)
        written = {spec.target for spec in self.source.graph_signature.output_specs}
        module = _module(graph, [*weights, *given], strip_source, written)
        placeholders = module.graph.find_nodes(op="placeholder")

        source = self.source
        targets = {SPEC[node].target for node in given}
        state = {}
        taken = {name.partition(".")[0] for name in targets if name}
        inputs = []
        for old, new in zip([*weights, *given], placeholders, strict=True):
            if (tensor := constant(old)) is None:
                inputs.append(_renamed(SPEC[old], new))
                continue
            name = new.name
            while name in taken or hasattr(module, name):
                name += "_"
            taken.add(name)
            state[name] = _alone(tensor)
            inputs.append(buffer_spec(new, name))
        results = operand(module.graph.output_node())
        specs = zip(source.graph_signature.output_specs, results, strict=True)
        outputs = [_renamed(*pair) for pair in specs]
        names = {
            old.name: new.name for old, new in zip(given, placeholders[len(weights) :], strict=True)
        }
        for spec in outputs:
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                spec.target = names[spec.target]
        signature = ExportGraphSignature(inputs, outputs)
        sample = source.example_inputs
        if sample and self.interface:
            sample = calls.convert_inputs(source, self.interface, sample)
        guards = calls.convert_guards(source, self.interface)
        return assemble(module, signature, source, state, guard_code=guards, example_inputs=sample)


def _open(
    module: fx.GraphModule, known: Sequence[torch.Tensor | None], graph: Graph, keep: Keep | None
) -> Graph:
    """Fill `graph` from `module`, whose inputs have the `known` values where those are not None."""
    copies: dict[Node, Node] = {}
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), known, strict=True))
    for node, tensor in inputs.items():
        if tensor is None:
            copies[node] = named_input(graph.fx, node.name)
            copies[node].meta["val"] = value(node)
            if is_tensor(node):
                ORDER[copies[node]] = memory_order(value(node))
    backed = set().union(*map(_symbols, copies))
    for node in module.graph.nodes:
        if (tensor := inputs.get(node)) is not None:
            copies[node] = graph.constant(tensor, node.name)
        elif node.op == "get_attr":
            held = getattr(module, node.target)
            if isinstance(held, torch.Tensor):
                copies[node] = graph.constant(held.detach(), node.name)
            else:
                copies[node] = graph.fx.create_node("get_attr", node.name)
                MODULE[copies[node]] = held
        elif node.op != "placeholder":
            new = copies[node] = graph.fx.node_copy(node, copies.__getitem__)
            saved = (*DEBUG_KEYS, "val", "unbacked_bindings")
            new.meta = {key: node.meta[key] for key in saved if key in node.meta}
            if "custom" in new.meta:
                new.meta["custom"] = {k: v for k, v in new.meta["custom"].items() if k != SITE_KEY}
            if node.op == "call_function" and keep and keep(node):
                FROZEN[new] = KEPT[new] = True
            # Shapes that depend on the data cannot be reasoned about.
            if any(_symbols(other) - backed for other in (node, *node.all_input_nodes)):
                FROZEN.add(new)
            if is_site(node):
                SITE[new] = {"name": node.name, "orders": {}}
            if node.target is _COND:
                _open_branches(graph, new, keep)
    views = [node for node in graph.nodes if node.target in NEED_STRIDES]
    insert_pins(graph)
    for node in views:
        if node not in KEPT:
            node.target = aten.reshape.default
    canonicalize(graph)
    return graph


def _open_branches(graph: Graph, cond: Node, keep: Keep | None) -> None:
    operands = operand(cond, 3)
    known = [constant(given) for given in operands]
    for index in (1, 2):
        body = _open(MODULE[operand(cond, index)], known, Graph(graph.fake_mode, graph.sizes), keep)
        # Names repeat between graphs, and the check cannot reach into a branch.
        for node in body.fx.nodes:
            SITE.pop(node)
        with graph.before(cond):
            holder = graph.fx.create_node("get_attr", operand(cond, index).name + "_body")
        BODY[holder] = body
        cond.update_arg(index, holder)
    cond.update_arg(3, tuple(given for given in operands if constant(given) is None))


def _symbols(node: Node) -> set[sympy.Symbol]:
    sizes = [size for tensor in tensors_in(node) for size in tensor.shape] or [value(node)]
    found = (private.expression(size) for size in sizes)
    return {name for size in found if isinstance(size, sympy.Basic) for name in size.free_symbols}


def _constants(graph: Graph) -> list[Node]:
    graph.prune(graph.fx.find_nodes(op="get_attr"))
    return [node for node in graph.fx.find_nodes(op="get_attr") if node in CONSTANT]


def _share_equal_constants(graph: Graph) -> None:
    """Layers that shared a weight have each been given a rewritten one."""
    alike: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for node in _constants(graph):
        held = CONSTANT[node]
        if held.layout != torch.strided or held.nbytes < _WORTH_SHARING or is_fake(held):
            continue
        ends = held[(0,) * held.dim()].item(), held[(-1,) * held.dim()].item()
        earlier = alike[held.shape, held.stride(), held.dtype, held.device, ends]
        CONSTANT[node] = next((x for x in earlier[:8] if torch.equal(x, held)), held)
        earlier += [held] * (CONSTANT[node] is held)


def _lift_from_bodies(graph: Graph) -> None:
    """Only the top level stores tensors, and both branches of a `cond` take the same operands."""
    for cond in graph.fx.find_nodes(op="call_function", target=_COND):
        bodies = [BODY[operand(cond, index)] for index in (1, 2)]
        for body in bodies:
            _lift_from_bodies(body)
        inner = [node for body in bodies for node in _constants(body)]
        for index, body in zip((1, 2), bodies, strict=True):
            OPERANDS[operand(cond, index)] = [*body.inputs, *inner]
        with graph.before(cond):
            lifted = [graph.constant(CONSTANT[node], node.name) for node in inner]
        cond.update_arg(3, (*operand(cond, 3), *lifted))


def _module(
    graph: Graph, inputs: Sequence[Node], strip_source: bool, written: Container[str | None] = ()
) -> fx.GraphModule:
    flat, children = fx.Graph(), {}
    copies: dict[Node, Node] = {}
    # The graph's own names go first, so that the report's names are the file's.
    for node in sorted(inputs, key=lambda node: node.graph is not graph.fx):
        # Torch finds a written input by a name that survives copying the graph.
        keeps_name = node.op == "placeholder" and node.name not in written
        make = named_input if keeps_name else fx.Graph.placeholder
        copies[node] = make(flat, node.name)
        copies[node].target = copies[node].name
        copies[node].meta["val"] = value(node)
    for node in reversed(inputs):
        if (first := next(iter(flat.nodes))) is not copies[node]:
            first.prepend(copies[node])
    for node in graph.fx.nodes:
        if node in copies:
            continue
        new = copies[node] = flat.node_copy(node, copies.__getitem__)
        saved = {*DEBUG_KEYS, "val", "unbacked_bindings"} - (
            {"stack_trace"} if strip_source else set()
        )
        new.meta = {key: node.meta[key] for key in saved if key in node.meta}
        if node in SITE:
            new.meta["custom"] = {**new.meta.get("custom", {}), SITE_KEY: SITE[node]}
        if node.op == "get_attr":
            new.target = new.name
            if node in BODY:
                children[new.name] = _module(BODY[node], OPERANDS[node], strip_source)
            else:
                children[new.name] = MODULE[node]
                if strip_source:
                    nodes.strip_source(MODULE[node])
    return fx.GraphModule(children, flat)


def _renamed(spec: Any, node: Any) -> Any:
    return replace(spec, arg=replace(spec.arg, name=node.name)) if isinstance(node, Node) else spec


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """A view would save all of its base."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
