"""Takes transposes out of XNNPACK's graph.

ExecuTorch adds one wherever a convolution meets a view, beside the program's own permute, which it
often undoes. No ATen graph can avoid that pair.
"""

from dataclasses import replace
from typing import Any

from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema

from graphlathe.ir.shapes import Factors

_MOST_AXES = 6
_NO_VALUE = 2**32 - 1
_SECOND_IS_TRANSPOSED = 1
_VIEWS = (schema.XNNStaticTranspose, schema.XNNStaticReshape)


def tensor_of(graph: Any, value: int) -> Any:
    held = graph.xvalues[value].xvalue_union
    return getattr(held, "tensor_value", held)


def ends_of(node: Any, making: bool) -> dict[str, int]:
    """The fields that name the values that a node makes, or those that it reads."""
    fields = vars(node.xnode_union).items()
    return {k: v for k, v in fields if k.endswith("_id") and k.startswith("output") == making}


def merge_transposes(graph: Any) -> None:
    """For fixed sizes only: a dynamic one is written as its largest value."""
    _Merger(graph).run()


class _Merger:
    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.nodes: list[Any] = []
        # The view that makes a value, and the value that stands in for one that is gone.
        self.views: dict[int, Any] = {}
        self.same: dict[int, int] = {}

    def run(self) -> None:
        for node in self.graph.xnodes:
            step = node.xnode_union
            for field, value in ends_of(node, making=False).items():
                setattr(step, field, self.same.get(value, value))
            if isinstance(step, _VIEWS) and not self._dropped_or_merged(node):
                self._add(node)
            elif not isinstance(step, _VIEWS):
                self._read_transposed(step)
                self._add(node)
        needed, self.graph.xnodes = set(self.graph.output_ids), []
        for node in reversed(self.nodes):
            if any(x in needed or self._is_external(x) for x in ends_of(node, True).values()):
                needed.update(ends_of(node, making=False).values())
                self.graph.xnodes.append(node)
        self.graph.xnodes.reverse()

    def _dropped_or_merged(self, node: Any) -> bool:
        """Replace a view, with those before it as far back as the second transpose, if it pays."""
        step, chain, seen = node.xnode_union, [node.xnode_union], 0
        transposes = isinstance(step, schema.XNNStaticTranspose)
        while earlier := self.views.get(chain[0].input_id):
            seen += isinstance(earlier, schema.XNNStaticTranspose)
            if seen > transposes:
                break
            chain.insert(0, earlier)
        for part in (chain, [step]):
            if (found := self._reordering(part)) is None:
                continue
            sizes, order = found
            source, moves = part[0].input_id, list(order) != sorted(order)
            merges = sum(isinstance(each, schema.XNNStaticTranspose) for each in part) > 1
            if moves and not (merges and len(sizes) <= _MOST_AXES):
                continue
            if moves:
                split = self._reshaped(node, source, self._value(source, sizes))
                source = self._value(source, [sizes[axis] for axis in order])
                moved = schema.XNNStaticTranspose(len(order), list(order), split, source, 0)
                self._add(replace(node, xnode_union=moved))
            self._reshaped(node, source, step.output_id)
            return True
        return False

    def _reordering(self, chain: list[Any]) -> Any:
        factors = Factors(self._sizes(chain[0].input_id))
        for step in chain:
            if isinstance(step, schema.XNNStaticTranspose):
                factors.permute(step.perm)
            elif not factors.reshape(self._sizes(step.output_id)):
                return None
        return factors.result()

    def _read_transposed(self, step: Any) -> None:
        """A product packs its second operand anyway, from either order."""
        if isinstance(step, schema.XNNBatchMatrixMultiply):
            view = self.views.get(step.input2_id)
            if isinstance(view, schema.XNNStaticTranspose) and list(view.perm) == [0, 2, 1]:
                step.input2_id, step.flags = view.input_id, step.flags | _SECOND_IS_TRANSPOSED

    def _reshaped(self, like: Any, source: int, result: int) -> int:
        sizes = self._sizes(result)
        if sizes == self._sizes(source) and not self._is_external(result):
            self.same[result] = source
            return source
        step = schema.XNNStaticReshape(len(sizes), sizes, source, result, 0)
        self._add(replace(like, xnode_union=step))
        return result

    def _add(self, node: Any) -> None:
        self.nodes.append(node)
        if isinstance(node.xnode_union, _VIEWS):
            self.views[node.xnode_union.output_id] = node.xnode_union

    def _value(self, like: int, sizes: list[Any]) -> int:
        number, held = len(self.graph.xvalues), self.graph.xvalues[like].xvalue_union
        tensor = replace(
            tensor_of(self.graph, like),
            num_dims=len(sizes),
            dims=sizes,
            constant_buffer_idx=0,
            external_id=_NO_VALUE,
            flags=0,
            id_out=number,
        )
        quantized = isinstance(held, schema.XNNQuantizedTensorValue)
        self.graph.xvalues.append(
            schema.XValue(replace(held, tensor_value=tensor) if quantized else tensor)
        )
        return number

    def _sizes(self, value: int) -> list[int]:
        return list(tensor_of(self.graph, value).dims)

    def _is_external(self, value: int) -> bool:
        return bool(tensor_of(self.graph, value).flags)
