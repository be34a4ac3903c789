"""Marks the input values on which a compiled runtime would give a plausible, wrong answer."""

from collections.abc import Iterator, Sequence

from torch.fx import Node

from graphlathe.bundles.manifest import Signature
from graphlathe.checking.inputs import readers, user_inputs
from graphlathe.checking.verify import Checker, Factory
from graphlathe.ir.nodes import aten, is_tensor, operand, shape, value
from graphlathe.report import InterfaceChange


def with_refusals(
    checker: Checker, signature: Signature, fresh: Factory, changes: Sequence[InterfaceChange]
) -> Signature:
    hiding = checker.mistreats_nan(fresh, changes)
    inputs = [
        described.model_copy(update={"refuses_nan": index in hiding, "indices": index_range(node)})
        for index, (described, node) in enumerate(
            zip(signature.inputs, user_inputs(checker.functional), strict=True)
        )
    ]
    return signature.model_copy(update={"inputs": inputs})


def index_range(node: Node) -> tuple[int, int] | None:
    """The least and greatest values in `node` that PyTorch looks up without an error.

    Past them, OpenVINO reads zeros, and all the runtimes count a negative id from the end.
    """
    ranges = [
        (-size if from_the_end else 0, size - 1)
        for indices, reader in readers(node, whole=True)
        for size, from_the_end in _indexed_axes(indices, reader)
        if isinstance(size, int) and not value(node).is_floating_point()
    ]
    return (max(low for low, _ in ranges), min(high for _, high in ranges)) if ranges else None


def _indexed_axes(indices: Node, reader: Node) -> Iterator[tuple[object, bool]]:
    if reader.target is aten.embedding.default and operand(reader, 1) is indices:
        yield shape(operand(reader))[0], False
    elif reader.target in (aten.index_select.default, aten.gather.default):
        if operand(reader, 2) is indices and (sizes := shape(operand(reader))):
            yield sizes[operand(reader, 1)], False
    elif reader.target is aten.index.Tensor:
        given = operand(reader, 1)
        # A mask stands for several axes, and holds no positions.
        if all(value(index).element_size() > 1 for index in given if is_tensor(index)):
            sizes = shape(operand(reader))
            yield from ((sizes[axis], True) for axis, each in enumerate(given) if each is indices)
