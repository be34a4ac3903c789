"""Gives a function of flat tensors the signature and the effects of the program it came from."""

import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphlathe.archive import stand_ins
from graphlathe.bundles import admission
from graphlathe.bundles.admission import REMEMBERED_SHAPES, Arguments, InvalidInputs, Seen
from graphlathe.bundles.manifest import Input, Output, Result, Signature, Value
from graphlathe.bundles.runners import FlatCall
from graphlathe.errors import InvalidProgram
from graphlathe.support.strides import arrange, span
from graphlathe.support.torch_private import pytree

STATE_FILE = "state.pt"
_HALF_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


def restore(call: FlatCall, folder: Path, signature: Signature) -> "Restored":
    """Wrap the flat function of the bundle in `folder`, starting from its saved buffers."""

    def here(storage: Any, saved_on: str) -> Any:
        return storage.cuda() if saved_on.startswith("cuda") else storage

    state = torch.load(folder / STATE_FILE, here, weights_only=True) if signature.state else []
    return Restored(call, signature, state)


@dataclass
class _Accepted:
    # The inputs that need rearranging, and those that want gradients.
    strided: list[int]
    tracked: list[int]
    # Whether its results have been seen to need no change.
    settled: bool = False


class Restored:
    """Checks the arguments, runs `call` on a list of them, and rebuilds the original's outputs.

    `call` gets each tensor dense, in the traced order of axes, and must not write to it. It may
    return its results in any order of axes, but must not reuse their memory.
    """

    def __init__(self, call: FlatCall, signature: Signature, state: Sequence[Tensor] = ()) -> None:
        self.call = call
        self.signature = signature
        self._first_state = state
        uses_gpu = any(
            x.device == "cuda" for side in (signature.inputs, signature.results) for x in side
        )
        self._devices = {"cuda": f"cuda:{torch.cuda.current_device()}"} if uses_gpu else {}
        self.state = [buffer.clone() for buffer in state]
        self._input_tree = _load_tree(signature.input_tree, signature.named_tuples)
        self._output_tree = _load_tree(signature.output_tree, signature.named_tuples)
        self._classes = len(pytree.SUPPORTED_NODES)
        args, kwargs = self._input_tree.unflatten(range(len(signature.inputs)))
        nested = not all(isinstance(arg, int) for arg in (*args, *kwargs.values()))
        self._arguments = Arguments(
            signature.argument_names, len(args), nested, self._nested_leaves
        )
        self._passed = [i for i, leaf in enumerate(signature.inputs) if leaf.kind != "constant"]
        described = list(enumerate(signature.inputs))
        self._finite = [(i, x) for i, x in described if x.refuses_nan or x.refuses_minus_infinity]
        self._indices = [(i, x) for i, x in described if x.indices]
        self._fresh = getattr(call, "fresh_results", False)
        self._checks = bool(signature.checks)
        self._single = self._output_tree.is_leaf()
        self._as_returned = all(
            o.source == "result" and o.index == i and not o.views
            for i, o in enumerate(signature.outputs)
        ) and len(signature.outputs) == len(signature.results)
        self._writes = [(i, r.writes) for i, r in enumerate(signature.results) if r.writes]
        self._strides = [r.strides and tuple(r.strides) for r in signature.results]
        # By the shapes and strides of calls that were accepted.
        self._accepted: dict[tuple[Any, ...], _Accepted] = {}

    def anew(self) -> "Restored":
        """The same function, with its buffers as they were saved."""
        return Restored(self.call, self.signature, self._first_state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = not kwargs and len(args) == self._arguments.plain_count
        leaves = args if plain else self._arguments.leaves(args, kwargs)
        key = tuple(
            [
                (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
                if isinstance(x, Tensor)
                else repr(x)
                for x in leaves
            ]
        )
        accepted = self._accepted.get(key) or self._accept(key, leaves)
        if self._finite or self._indices or self._writes:
            self._check_values(leaves)
        flat = self._flat(leaves, accepted)
        raw = self.call(flat)
        if self._checks:
            *raw, flags = raw
            admission.check_flags(self.signature, flags.tolist())
        if accepted.settled:
            results = list(raw)
        else:
            results = self._settle(raw, flat)
            accepted.settled = self._fresh and all(map(operator.is_, raw, results))
        if self._writes:
            with torch.no_grad():
                for index, place in self._writes:
                    if (target := self._value(place, leaves, results)) is not results[index]:
                        target.copy_(results[index])
        if accepted.tracked and torch.is_grad_enabled():
            results = list(_NoBackward.apply(results, *(leaves[i] for i in accepted.tracked)))
        if not self._as_returned:
            results = [self._output(item, leaves, results) for item in self.signature.outputs]
        return results[0] if self._single else self._output_tree.unflatten(results)

    def through_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call on NumPy arrays. A write to an input reaches the array."""

        def tensor(array: np.ndarray) -> Tensor:
            shared = array.flags.writeable and min(array.strides, default=0) >= 0
            return torch.from_numpy(array if shared else array.copy())

        args, kwargs = pytree.tree_map_only(np.ndarray, tensor, (args, kwargs))
        return pytree.tree_map_only(Tensor, lambda x: x.numpy(force=True), self(*args, **kwargs))

    def _nested_leaves(self, call: Any) -> Any:
        with suppress(ValueError):
            return self._input_tree.flatten_up_to(call)
        # A dict may stand for an object, and its real class may have been registered by now.
        if self._classes != (classes := len(pytree.SUPPORTED_NODES)):
            self._input_tree = _load_tree(self.signature.input_tree, self.signature.named_tuples)
            self._classes = classes
        return self._input_tree.flatten_up_to(stand_ins.with_classes(self._input_tree, call))

    def _accept(self, key: tuple[Any, ...], leaves: Sequence[Any]) -> _Accepted:
        tensors = {index: x for index, x in enumerate(leaves) if isinstance(x, Tensor)}
        seen = [
            Seen(x.shape, x.stride(), str(x.dtype).removeprefix("torch."), str(x.device))
            if index in tensors
            else x
            for index, x in enumerate(leaves)
        ]
        admission.check(self.signature, seen, self._devices)
        if len(self._accepted) >= REMEMBERED_SHAPES:
            self._accepted.clear()
        inputs = self.signature.inputs
        accepted = self._accepted[key] = _Accepted(
            [i for i, x in tensors.items() if not x.permute(inputs[i].order).is_contiguous()],
            [i for i, x in tensors.items() if x.requires_grad],
        )
        return accepted

    def _check_values(self, leaves: Sequence[Any]) -> None:
        for index, described in self._finite:
            admission.check_finite(described, _searchable(leaves[index]))
        for index, described in self._indices:
            admission.check_indices(described, leaves[index].numpy(force=True))
        for _, place in self._writes:
            if place.source == "input":
                _check_unshared(place.index, self.signature.inputs, leaves)

    def _flat(self, leaves: Sequence[Any], accepted: _Accepted) -> list[Any]:
        if accepted.strided or accepted.tracked:
            leaves = [x.detach() if i in accepted.tracked else x for i, x in enumerate(leaves)]
            for index in accepted.strided:
                leaves[index] = arrange(leaves[index], self.signature.inputs[index].order)
        return [leaves[index] for index in self._passed] + self.state

    def _settle(self, raw: Sequence[Tensor], flat: list[Any]) -> list[Tensor]:
        """Give each result the original's strides, and memory of its own."""
        taken = {leaf.untyped_storage().data_ptr() for leaf in flat if isinstance(leaf, Tensor)}
        results = []
        for result, described, strides in zip(
            raw, self.signature.results, self._strides, strict=True
        ):
            if result.is_cpu and described.device != "cpu":
                result = result.to(self._devices[described.device])
            if not described.writes and result.stride() != strides:
                result = _with_strides(result, described)
            in_place = (
                described.writes and result is flat[self.signature.place_of(described.writes)]
            )
            if (address := result.untyped_storage().data_ptr()) in taken and not in_place:
                result = result.clone()
            taken.add(address)
            results.append(result)
        return results

    def _output(self, output: Output, leaves: Sequence[Any], results: list[Tensor]) -> Any:
        value = self._value(output, leaves, results)
        if not output.views:
            return value
        for view in output.views:
            _, name, overload = view.operator.split(".")
            args = [
                [self._value(item, leaves, results) for item in arg]
                if isinstance(arg, list)
                else self._value(arg, leaves, results)
                for arg in view.args
            ]
            kwargs = {key: self._value(arg, leaves, results) for key, arg in view.kwargs.items()}
            take = getattr(getattr(torch.ops.aten, name), overload)
            if not take.is_view:
                raise InvalidProgram(f"the manifest lists {view.operator} as a view")
            value = take(value, *args, **kwargs)
            value = value if view.item is None else value[view.item]
        return value

    def _value(self, place: Value, leaves: Sequence[Any], results: list[Tensor]) -> Any:
        match place.source:
            case "result":
                return results[place.index]
            case "input":
                return leaves[place.index]
            case "state":
                return self.state[place.index]
            case "number":
                return results[place.index].item()
            case "torch":
                return getattr(torch, place.value)
        return place.value


class _NoBackward(torch.autograd.Function):
    """Ties results to inputs that want gradients, so that a backward pass cannot skip them."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("Graphlathe's results are for inference and have no backward pass")


def _with_strides(result: Tensor, described: Result) -> Tensor:
    result = arrange(result, described.order)
    return result.as_strided(result.shape, described.strides) if described.strides else result


def _load_tree(text: str, named_tuples: dict[str, list[str]]) -> Any:
    stand_ins.provide(
        {  # type: ignore[typeddict-item]
            "module_call_graph": [{"signature": {"in_spec": text, "out_spec": text}}],  # type: ignore[typeddict-item]
            "treespec_namedtuple_fields": {
                name: {"field_names": fields} for name, fields in named_tuples.items()
            },
        }
    )
    stand_ins.forget_parsed_specs()
    try:
        return pytree.treespec_loads(text)
    finally:
        stand_ins.forget_parsed_specs()


def _searchable(leaf: Tensor) -> Any:
    """In NumPy, since torch would wake its own threads, which then spin beside the runtime's."""
    if not leaf.is_cpu:
        return leaf
    if (infinity := _HALF_INFINITY.get(leaf.dtype)) is None or not leaf.numel():
        return leaf.numpy(force=True) if leaf.numel() else leaf
    # NumPy compares halves one by one. As integers, a NaN is past the infinity of its sign.
    bits = leaf.detach().view(torch.int16).numpy()
    lowest = int(bits.view("uint16").max()) - 0x8000
    above = bits.max() >= infinity or lowest > infinity
    return np.array([math.inf if above else 0, -math.inf if lowest == infinity else 0])


def _check_unshared(written: int, inputs: list[Input], leaves: Sequence[Any]) -> None:
    """The write happens last, so another input on the same memory would not see it in time."""
    start, end = _span(leaves[written])
    for index, leaf in enumerate(leaves):
        if index != written and isinstance(leaf, Tensor):
            other_start, other_end = _span(leaf)
            if max(start, other_start) < min(end, other_end):
                raise InvalidInputs(
                    f"the program writes to {inputs[written].name}, which shares memory with "
                    f"{inputs[index].name}: pass a copy of one"
                )


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.element_size()
