"""Makes inputs and outputs channels-last, on request."""

from torch.export.graph_signature import OutputKind
from torch.fx import Node

from graphlathe.errors import InvalidOptions
from graphlathe.graph import Graph
from graphlathe.nodes import channels_last, inverse, is_tensor, operand, rank, shape, value
from graphlathe.pins import pin
from graphlathe.report import InterfaceChange
from graphlathe.rewrite import Context


def channels_last_interface(graph: Graph, context: Context) -> None:
    asked = context.options.channels_last
    inputs = {node.name: node for node in graph.user_inputs if is_tensor(node)}
    specs = graph.output.meta["specs"]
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
        sizes = [size if isinstance(size, int) else str(size) for size in shape(changed)]
        context.interface.append(
            InterfaceChange(tensor=name, kind="channels-last", shape=sizes, permutation=list(order))
        )
        context.record("interface", node, name)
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
