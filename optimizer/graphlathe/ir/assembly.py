"""Makes an `ExportedProgram` of a graph module, without tracing."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.fx import GraphModule, Node

from graphlathe.ir.nodes import is_tensor, operand
from graphlathe.support import torch_private as private


def assemble(
    module: GraphModule,
    signature: specs.ExportGraphSignature,
    like: ExportedProgram,
    added: Mapping[str, Any] = {},
    **changes: Any,
) -> ExportedProgram:
    """A program that is called as `like` is, with its stored tensors and the `added` ones."""
    targets = {spec.target for spec in signature.input_specs}
    state, constants = (
        {name: held for name, held in tensors.items() if name in targets}
        for tensors in (like.state_dict, like.constants)
    )
    parts = {
        "state_dict": state | dict(added),
        "constants": {name: held for name, held in constants.items() if name not in added},
        "range_constraints": deepcopy(like.range_constraints),
        # Signatures of inner modules name nodes that rewrites remove.
        "module_call_graph": like.module_call_graph[:1],
        "example_inputs": like.example_inputs,
        "guard_code": private.guards(like),
    }
    return private.assemble(root=module, graph_signature=signature, **parts | changes)


def assemble_flat(
    module: GraphModule,
    stored: Sequence[specs.InputSpec],
    like: ExportedProgram,
    added: Mapping[str, Any] = {},
    **changes: Any,
) -> ExportedProgram:
    """A program that takes the inputs after the `stored` ones by position, and returns a tuple."""
    given = module.graph.find_nodes(op="placeholder")[len(stored) :]
    results = operand(module.graph.output_node())
    signature = specs.ExportGraphSignature(
        [*stored, *(specs.InputSpec(specs.InputKind.USER_INPUT, _named(x), None) for x in given)],
        [specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _named(x), None) for x in results],
    )
    taken, returned = map(
        private.pytree.tree_structure, [((0,) * len(given), {}), (0,) * len(results)]
    )
    call = ModuleCallSignature([], [], taken, returned, [x.name for x in given])
    flat = {"module_call_graph": [ModuleCallEntry("", call)], "example_inputs": None}
    return assemble(module, signature, like, added, guard_code=(), **flat | changes)


def buffer_spec(node: Node, name: str) -> specs.InputSpec:
    return specs.InputSpec(specs.InputKind.BUFFER, _named(node), name, True)


def _named(node: Node) -> Any:
    return (specs.TensorArgument if is_tensor(node) else specs.SymIntArgument)(node.name)
