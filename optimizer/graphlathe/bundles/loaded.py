"""A bundle as its caller gets it, for tensors or NumPy arrays. No torch unless it is needed."""

import json
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphlathe.archive import grammar
from graphlathe.bundles import admission
from graphlathe.bundles.admission import REMEMBERED_SHAPES, Arguments, Seen
from graphlathe.bundles.manifest import Signature
from graphlathe.bundles.runners import ArrayCall, FlatCall
from graphlathe.errors import InvalidProgram

if TYPE_CHECKING:
    from graphlathe.bundles.calling import Restored

_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}


class Bundle:
    """Arrays give arrays, and tensors give tensors."""

    def __init__(self, call: FlatCall, folder: Path, signature: Signature) -> None:
        self._call, self._folder, self._signature = call, folder, signature
        self._on_arrays = _OnArrays.of(call, signature)
        if self._on_arrays is None or sys.modules.get("torch"):
            assert self.on_tensors  # So that a fault shows on loading, and the first call is quick.

    @cached_property
    def on_tensors(self) -> "Restored":
        from graphlathe.bundles.calling import restore

        return restore(self._call, self._folder, self._signature)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        torch, first = sys.modules.get("torch"), args and type(args[0])
        if torch and first is torch.Tensor:
            return self.on_tensors(*args, **kwargs)
        arrays = first is np.ndarray or _holds_an_array((args, kwargs))
        if self._on_arrays and (arrays or not torch):
            return self._on_arrays(*args, **kwargs)
        run = self.on_tensors
        return run.through_tensors(args, kwargs) if arrays else run(*args, **kwargs)


def _holds_an_array(given: Any) -> bool:
    if isinstance(given, tuple | list | dict):
        return any(map(_holds_an_array, given.values() if isinstance(given, dict) else given))
    return isinstance(given, np.ndarray)


class _OnArrays:
    """What `Restored` does for tensors, for a program that only computes new values."""

    @classmethod
    def of(cls, call: FlatCall, signature: Signature) -> "_OnArrays | None":
        try:
            for tree in (signature.input_tree, signature.output_tree):
                list(grammar.containers(tree))
        except ValueError as error:
            raise InvalidProgram(f"the manifest's {error}") from None
        writes = any(result.writes for result in signature.results)
        views = any(output.views or output.source == "torch" for output in signature.outputs)
        able = isinstance(call, ArrayCall) and not (writes or views)
        return cls(call, signature) if able else None  # type: ignore[arg-type]

    def __init__(self, call: ArrayCall, signature: Signature) -> None:
        self._run, self._signature = call.on_arrays, signature
        taken, self._returned = (
            _Tree(json.loads(text)[1], signature)
            for text in (signature.input_tree, signature.output_tree)
        )
        nested = any(argument.kind for group in taken.children for argument in group.children)
        count = len(taken.children[0].children)
        self._arguments = Arguments(
            signature.argument_names, count, nested, lambda call: [*taken.leaves(call)]
        )
        self._passed = [(i, x) for i, x in enumerate(signature.inputs) if x.kind != "constant"]
        self._searched = [
            (i, x)
            for i, x in self._passed
            if x.indices or x.refuses_nan or x.refuses_minus_infinity
        ]
        # For each accepted set of shapes and strides, the inputs that need rearranging.
        self._accepted: dict[tuple[Any, ...], list[int]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = not kwargs and len(args) == self._arguments.plain_count
        leaves = args if plain else self._arguments.leaves(args, kwargs)
        key = tuple(
            [
                (x.shape, x.strides, x.dtype) if isinstance(x, np.ndarray) else repr(x)
                for x in leaves
            ]
        )
        if (strided := self._accepted.get(key)) is None:
            strided = self._accept(key, leaves)
        for index, described in self._searched:
            admission.check_finite(described, leaves[index])
            if described.indices:
                admission.check_indices(described, leaves[index])
        results = self._run(
            [_arranged(leaves[i], x.order) if i in strided else leaves[i] for i, x in self._passed]
        )
        if self._signature.checks:
            admission.check_flags(self._signature, results[-1].tolist())
        return self._returned.built(self._outputs(leaves, results))

    def _accept(self, key: tuple[Any, ...], leaves: Sequence[Any]) -> list[int]:
        arrays = {index: x for index, x in enumerate(leaves) if isinstance(x, np.ndarray)}
        seen = [
            Seen(x.shape, tuple(step // x.itemsize for step in x.strides), str(x.dtype))
            if index in arrays
            else x
            for index, x in enumerate(leaves)
        ]
        admission.check(self._signature, seen, {})
        if len(self._accepted) >= REMEMBERED_SHAPES:
            self._accepted.clear()
        inputs = self._signature.inputs
        strided = self._accepted[key] = [
            i for i, x in arrays.items() if not x.transpose(inputs[i].order).flags.c_contiguous
        ]
        return strided

    def _outputs(self, leaves: Sequence[Any], results: Sequence[np.ndarray]) -> Iterator[Any]:
        for output in self._signature.outputs:
            match output.source:
                case "result":
                    yield results[output.index]
                case "number":
                    yield results[output.index].item()
                case _:
                    yield leaves[output.index] if output.source == "input" else output.value


def _arranged(array: np.ndarray, order: list[int]) -> np.ndarray:
    return array.transpose(order).copy().transpose(np.argsort(order))


class _Tree:
    """A serialized torch pytree. A class with named fields, such as a model's output, is a dict."""

    def __init__(self, spec: Mapping[str, Any], signature: Signature) -> None:
        self.kind = spec["type"]
        self.children = [_Tree(child, signature) for child in spec["children_spec"]]
        self._make: Any = _SEQUENCES.get(self.kind)
        self._keys: Sequence[Any] = ()
        if self.kind == "collections.namedtuple":
            self._make = namedtuple("Output", signature.named_tuples[spec["context"]])._make  # type: ignore[attr-defined]
        elif self.kind and not self._make:
            self._keys = grammar.field_names(json.loads(spec["context"]), len(self.children))

    def leaves(self, given: Any) -> Iterator[Any]:
        if self.kind is None:
            yield given
            return
        listed = self._make and isinstance(given, tuple | list) and len(given) == len(self.children)
        if not listed and (
            self._make or not isinstance(given, Mapping) or given.keys() != set(self._keys)
        ):
            wanted = f"{len(self.children)} items" if self._make else f"the keys {list(self._keys)}"
            raise ValueError(f"expected {wanted}, but got a {type(given).__name__} without them")
        for child, item in zip(
            self.children, given if listed else map(given.get, self._keys), strict=True
        ):
            yield from child.leaves(item)

    def built(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        items = [child.built(leaves) for child in self.children]
        return self._make(items) if self._make else dict(zip(self._keys, items, strict=True))
