"""Attention gives zeros for a query whose keys are all masked. Torch's ONNX exporter does not."""

import math

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.ir.nodes import all_nodes, arguments, aten, dtype


def zero_blind_rows(program: ExportedProgram) -> None:
    """Spell those zeros out, in place. A mask that no input reaches is covered by the check."""
    stored = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target}
    varying: set[Node] = set()
    for node in all_nodes(program.graph_module):
        given = node.op == "placeholder" and node.name not in stored
        if given or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        attends = node.target is aten.scaled_dot_product_attention.default
        if attends and (mask := arguments(node)["attn_mask"]) in varying:
            _zero(node, mask)
    for module in program.graph_module.modules():
        module.recompile()


def _zero(attention: Node, mask: Node) -> None:
    graph, readers = attention.graph, list(attention.users)
    with graph.inserting_before(attention.next):
        if dtype(mask) != torch.bool:
            mask = graph.call_function(aten.ne.Scalar, (mask, -math.inf))
        seeing = graph.call_function(aten.any.dim, (mask, -1, True))
        zeroed = graph.call_function(aten.where.ScalarOther, (seeing, attention, 0.0))
    for reader in readers:
        reader.replace_input_with(attention, zeroed)
