"""Changes how inputs and outputs are passed, on request."""

from typing import Any

from torch.export.graph_signature import OutputKind
from torch.fx import Node

from graphlathe.errors import InvalidOptions
from graphlathe.interface import space_to_depth
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.marks import OUTPUT_SPECS
from graphlathe.ir.nodes import aten, is_tensor, operand, rank, shape, value
from graphlathe.ir.pins import pin
from graphlathe.report import InterfaceChange
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.layers import layer_of
from graphlathe.rewriting.space_depth import on_shuffled, shuffle_plan
from graphlathe.support.strides import channels_last, inverse


def change_interface(graph: Graph, context: Context) -> None:
    for name in dict.fromkeys(context.options.shuffle_inputs):
        try:
            _hand_over_shuffle(graph, name, context)
        except Decline as reason:
            raise InvalidOptions(f"shuffle_inputs: {name} cannot be shuffled: {reason}") from None
    _make_channels_last(graph, context)


def _hand_over_shuffle(graph: Graph, name: str, context: Context) -> None:
    inputs = {node.name: node for node in graph.user_inputs}
    if name not in inputs:
        raise Decline(f"the inputs are {', '.join(inputs)}")
    given = inputs[name]
    readers = [r for r in graph.value_readers(given) if r.target is not aten.sym_size.int]
    layer = layer_of(readers[0]) if len(readers) == 1 else None
    if layer is None or graph.is_exposed(given):
        raise Decline("one convolution with constant weights must be its only reader")
    padding = shuffle_plan(layer, readers[0])
    padded = [size + sum(sides) for size, sides in zip(shape(given)[2:], padding, strict=True)]
    graph.reshape_input(given, space_to_depth([*value(given).shape[:2], *padded], layer.stride)[2])
    with graph.before(readers[0]):
        graph.replace({readers[0]: on_shuffled(layer, given).emit(graph)})
    recipe = {"block": list(layer.stride), "padding": padding}
    _record(context, name, given, "space-to-depth", recipe)


def _record(context: Context, name: str, node: Node, kind: Any, recipe: dict[str, Any]) -> None:
    sizes = [size if isinstance(size, int) else str(size) for size in shape(node)]
    context.interface.append(InterfaceChange(tensor=name, kind=kind, shape=sizes, **recipe))
    context.record("interface", node, f"{name}: {kind}")


def _make_channels_last(graph: Graph, context: Context) -> None:
    asked = context.options.channels_last
    inputs = {node.name: node for node in graph.user_inputs if is_tensor(node)}
    specs = OUTPUT_SPECS[graph.output]
    places = [place for place, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
    outputs = {f"output{index}": place for index, place in enumerate(places)}
    results = list(operand(graph.output))
    tensors = inputs | {name: results[at] for name, at in outputs.items() if is_tensor(results[at])}
    for name in asked:
        if name != "all" and (name not in tensors or rank(tensors[name]) < 3):
            able = ", ".join(name for name, node in tensors.items() if rank(node) > 2) or "none"
            raise InvalidOptions(
                f"channels_last: no input or output of rank 3 or more is called {name!r}; "
                f"there are: {able}"
            )
    for name, node in tensors.items():
        if name not in asked and not ("all" in asked and rank(node) in (4, 5)):
            continue
        order = channels_last(rank(node))
        if name in inputs:
            if graph.is_exposed(node):
                raise InvalidOptions(
                    f"channels_last: the program writes to, returns or reads the strides of {name}"
                )
            changed = _permute_input(graph, node)
        else:
            x = operand(node) if node.target is pin else node
            with graph.before(graph.output, origin=node):
                moved = graph.permute(x, order)
                changed = graph.call(pin, moved, tuple(range(rank(x))), True, val=value(moved))
            results[outputs[name]] = changed
        _record(context, name, changed, "channels-last", {"permutation": list(order)})
    replaced = graph.output.all_input_nodes
    graph.output.args = (tuple(results),)
    graph.prune(replaced)


def _permute_input(graph: Graph, node: Node) -> Node:
    order = channels_last(rank(node))
    readers = graph.value_readers(node)
    graph.reshape_input(node, [value(node).shape[axis] for axis in order])
    with graph.before(graph.inputs[-1].next, origin=readers[0] if readers else None):
        original = graph.permute(node, inverse(order))
    for reader in readers:
        reader.replace_input_with(node, original)
    return node
