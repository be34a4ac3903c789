"""Gives a function of flat tensors the signature and the effects of the program it came from."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from graphlathe.archive import grammar, stand_ins
from graphlathe.bundles.manifest import Input, Output, Result, Signature, Value
from graphlathe.errors import GraphlatheError, InvalidProgram
from graphlathe.support.strides import arrange, span
from graphlathe.support.torch_private import pytree

STATE_FILE = "state.pt"
_REMEMBERED_SHAPES = 1024
_HALF_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}

FlatCall = Callable[[list[Any]], Sequence[Tensor]]


class InvalidInputs(GraphlatheError, ValueError):
    """A result was called with arguments that its program was not exported for."""

    code = "invalid_inputs"


def restore(call: FlatCall, folder: Path, signature: Signature) -> "Restored":
    """Wrap the flat function of the bundle in `folder`, starting from its saved buffers."""

    def here(storage: Any, saved_on: str) -> Any:
        return storage.cuda() if saved_on.startswith("cuda") else storage

    state = torch.load(folder / STATE_FILE, here, weights_only=True) if signature.state else []
    return Restored(call, signature, state)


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
        args, kwargs = self._input_tree.unflatten(range(len(signature.inputs)))
        self._positional = signature.argument_names[: len(args)]
        self._names = set(signature.argument_names)
        self._nested = not all(isinstance(arg, int) for arg in (*args, *kwargs.values()))
        self._passed = [i for i, leaf in enumerate(signature.inputs) if leaf.kind != "constant"]
        self._no_nan = [i for i, leaf in enumerate(signature.inputs) if leaf.refuses_nan]
        self._no_floor = [i for i, x in enumerate(signature.inputs) if x.refuses_minus_infinity]
        self._indices = [(i, x.indices) for i, x in enumerate(signature.inputs) if x.indices]
        self._writes = [(i, r.writes) for i, r in enumerate(signature.results) if r.writes]
        self._strides = [r.strides and tuple(r.strides) for r in signature.results]
        # For each accepted set of shapes and strides, the inputs that need rearranging.
        self._accepted: dict[tuple[Any, ...], list[int]] = {}

    def anew(self) -> "Restored":
        """The same function, with its buffers as they were saved."""
        return Restored(self.call, self.signature, self._first_state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        simple = (
            not self._nested
            and not kwargs
            and len(args) == len(self._names) == len(self._positional)
        )
        leaves = args if simple else self._leaves(args, kwargs)
        flat = self._admit(leaves)
        tracked = [leaf for leaf in flat if isinstance(leaf, Tensor) and leaf.requires_grad]
        if tracked:
            flat = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in flat]
        flat += self.state
        raw = self.call(flat)
        if self.signature.checks:
            *raw, flags = raw
            if any(failed := flags.tolist()):
                raise InvalidInputs(self.signature.checks[failed.index(1)])
        results = self._settle(raw, flat)
        if self._writes:
            with torch.no_grad():
                for index, place in self._writes:
                    self._value(place, leaves, results).copy_(results[index])
        if tracked and torch.is_grad_enabled():
            results = list(_NoBackward.apply(results, *tracked))
        outputs = [self._output(item, leaves, results) for item in self.signature.outputs]
        return outputs[0] if self._output_tree.is_leaf() else self._output_tree.unflatten(outputs)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        names = self.signature.argument_names
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != self._names:
            raise InvalidInputs(
                f"expected the arguments ({', '.join(names)}), but got {len(args)} positional"
                + (f" and {', '.join(kwargs)}" if kwargs else "")
            )
        if by_keyword := names[len(self._positional) : len(args)]:
            raise InvalidInputs(f"{', '.join(by_keyword)} must be passed by keyword, as at export")
        if not self._nested:
            return [given[name] for name in names]
        positional = tuple(given.pop(name) for name in self._positional)
        try:
            return self._input_tree.flatten_up_to((positional, given))
        except ValueError as error:
            raise InvalidInputs(f"the arguments are not nested as exported: {error}") from None

    def _admit(self, leaves: Sequence[Any]) -> list[Any]:
        key = tuple(
            (leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
            if isinstance(leaf, Tensor)
            else repr(leaf)
            for leaf in leaves
        )
        inputs = self.signature.inputs
        if (strided := self._accepted.get(key)) is None:
            _check(self.signature, leaves, self._devices)
            if len(self._accepted) >= _REMEMBERED_SHAPES:
                self._accepted.clear()
            strided = self._accepted[key] = [
                index
                for index, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor)
                and not leaf.permute(inputs[index].order).is_contiguous()
            ]
        for index in self._no_nan:
            _check_no_nan(inputs[index], leaves[index])
        for index in self._no_floor:
            _check_no_nan(inputs[index], leaves[index], sign=-1)
        for index, (least, most) in self._indices:
            _check_indices(inputs[index], leaves[index], least, most)
        for _, place in self._writes:
            if place.source == "input":
                _check_unshared(place.index, inputs, leaves)
        return [
            arrange(leaves[index], inputs[index].order) if index in strided else leaves[index]
            for index in self._passed
        ]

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
            if (address := result.untyped_storage().data_ptr()) in taken:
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
            operator = getattr(getattr(torch.ops.aten, name), overload)
            if not operator.is_view:
                raise InvalidProgram(f"the manifest lists {view.operator} as a view")
            value = operator(value, *args, **kwargs)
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


def _check(signature: Signature, leaves: Sequence[Any], devices: dict[str, str]) -> None:
    for described, leaf in zip(signature.inputs, leaves, strict=True):
        _check_kind(described, leaf, devices.get(str(described.device), described.device))
    sizes = {}
    for name, symbol in signature.symbols.items():
        leaf, place = leaves[symbol.input], signature.inputs[symbol.input].name
        if symbol.axis is not None:
            leaf, place = leaf.shape[symbol.axis], f"axis {symbol.axis} of {place}"
        sizes[name], rest = divmod(leaf - symbol.offset, symbol.scale)
        if rest:
            raise InvalidInputs(f"{place} must be {symbol.scale}*n + {symbol.offset}, not {leaf}")
        for word, limit, sign in (("least", symbol.min, -1), ("most", symbol.max, 1)):
            if limit is not None and (sizes[name] - limit) * sign > 0:
                bound = limit * symbol.scale + symbol.offset
                raise InvalidInputs(f"{place} must be at {word} {bound}, not {leaf}")

    def size_of(size: int | str) -> Any:
        text = re.sub(r"\b[a-z]+\d+\b", lambda name: f"({sizes.get(name[0])})", str(size))
        return _evaluate(text, leaves) if isinstance(size, str) else size

    for described, leaf in zip(signature.inputs, leaves, strict=True):
        if described.kind == "tensor":
            expected, actual = list(map(size_of, described.shape)), list(leaf.shape)
            if expected != actual:
                raise InvalidInputs(f"{described.name} must have shape {expected}, not {actual}")
        elif described.kind == "number" and leaf != (number := size_of(described.value)):
            raise InvalidInputs(f"{described.name} must be {number}, not {leaf}")
    for guard in signature.guards:
        if not _evaluate(guard, leaves):
            named = re.sub(
                r"L\['inputs'\]\[(\d+)\]", lambda m: signature.inputs[int(m[1])].name, guard
            )
            raise InvalidInputs(f"the program was exported for inputs where {named}")


def _check_kind(described: Input, leaf: Any, device: str | None) -> None:
    name, found = described.name, type(leaf).__name__
    if described.kind == "constant":
        same = not isinstance(leaf, Tensor) and leaf == described.value
        if not same and repr(leaf) != repr(described.value):  # NaN is not equal to itself.
            raise InvalidInputs(f"{name} was fixed to {described.value!r} at export, not {leaf!r}")
    elif described.kind == "number":
        if not isinstance(leaf, int):
            raise InvalidInputs(f"{name} must be an integer, not {found}")
    elif not isinstance(leaf, Tensor):
        raise InvalidInputs(f"{name} must be a tensor, not {found}")
    elif str(leaf.dtype) != f"torch.{described.dtype}":
        raise InvalidInputs(f"{name} must be torch.{described.dtype}, not {leaf.dtype}")
    elif str(leaf.device) != device:
        raise InvalidInputs(f"{name} must be on {device}, not {leaf.device}")
    elif leaf.ndim != len(described.shape):
        raise InvalidInputs(f"{name} must have shape {described.shape}, not {list(leaf.shape)}")


def _check_indices(described: Input, leaf: Tensor, least: int, most: int) -> None:
    values = leaf.numpy(force=True)
    if values.size and not least <= values.min() <= values.max() <= most:
        raise InvalidInputs(
            f"{described.name} is looked up in a table, so it must hold {least} to {most}, "
            f"not {values.min()} to {values.max()}"
        )


def _check_no_nan(described: Input, leaf: Tensor, sign: int = 1) -> None:
    """The infinity of the other sign passes."""
    if leaf.numel() and not (_below_infinity(leaf) if sign > 0 else _above_floor(leaf)):
        raise InvalidInputs(
            f"{described.name} holds NaN or infinity, which this runtime would not pass on as the "
            "original does. Optimize again with such inputs, or use format 'pt2'."
        )


def _below_infinity(leaf: Tensor) -> bool:
    if not leaf.is_cpu:
        return bool(leaf.max() < math.inf)
    # In NumPy, since torch would wake its own threads, which then spin beside the runtime's.
    if (infinity := _HALF_INFINITY.get(leaf.dtype)) is None:
        return bool(leaf.numpy(force=True).max() < math.inf)
    # NumPy compares halves one by one. As integers, a NaN is past the infinity of its sign.
    bits = leaf.view(torch.int16).numpy(force=True)
    return bool(bits.max() < infinity and bits.view("uint16").max() <= infinity | 0x8000)


def _above_floor(leaf: Tensor) -> bool:
    in_numpy = leaf.is_cpu and leaf.dtype not in _HALF_INFINITY
    return bool((leaf.numpy(force=True) if in_numpy else leaf).min() != -math.inf)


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


def _evaluate(text: str, leaves: Sequence[Any]) -> Any:
    try:
        code = grammar.guard(text)
    except ValueError as error:
        raise InvalidProgram(f"the manifest's {error}") from None
    return eval(code, {**SYMPY_INTERP, "L": {"inputs": leaves}, "math": math, "inf": math.inf})
