"""Every use of torch's private serialization API."""

import copy
import dataclasses
import threading
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch._export.serde import schema as torch_schema
from torch._export.serde import serialize as torch_serde
from torch._export.serde.union import _Union
from torch._export.verifier import load_verifier
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from graphlathe.archive import schema
from graphlathe.archive.stand_ins import without_classes

Converter = Callable[[Any], Any]
_ONE_AT_A_TIME = threading.Lock()  # torch keeps the running deserializer in a global


def registered_operators() -> set[str]:
    """Names such as `aten::add.Tensor`. TorchScript's builtins, such as `save`, are not here."""
    return set(torch._C._dispatch_get_all_op_names())


class _Dataclasses:
    """Turns JSON into torch's dataclasses, reading each class's type hints once, not per value."""

    def __init__(self, place: Callable[[schema.Device], torch.device]) -> None:
        def device(given: schema.Device) -> Any:
            placed = place(given)
            return torch_schema.Device(placed.type, placed.index)

        self._known: dict[Any, Converter] = {torch_schema.Device: device, float: float}

    def converter(self, kind: Any) -> Converter:
        if kind not in self._known:
            self._known[kind] = lambda value: self._known[kind](value)  # graphs hold graphs
            self._known[kind] = self._build(kind)
        return self._known[kind]

    def _build(self, kind: Any) -> Converter:
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if origin is list:
            item = self.converter(parts[0])
            return lambda values: [item(value) for value in values]
        if origin is dict:
            item = self.converter(parts[1])
            return lambda values: {key: item(value) for key, value in values.items()}
        if origin in (typing.Union, types.UnionType):
            item = self.converter(parts[0])
            return lambda value: None if value is None else item(value)
        if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
            return lambda value: value
        hints = typing.get_type_hints(kind, vars(torch_schema))
        fields = {name: self.converter(hint) for name, hint in hints.items() if name != "_type"}
        if not issubclass(kind, _Union):
            return lambda given: kind(**{k: fields[k](v) for k, v in given.items() if k in fields})

        @cache
        def blank(tag: str) -> dict[str, Any]:
            return vars(kind.create(**{tag: 0}))

        def choice(given: dict[str, Any]) -> Any:
            ((tag, value),) = given.items()
            made = object.__new__(kind)
            object.__setattr__(made, "__dict__", {**blank(tag), tag: fields[tag](value)})
            return made

        return choice


def _quick_deserializer() -> Any:
    """torch's own, except that it parses each size once and skips dispatch for static tensors."""
    deserializer: Any = torch_serde.GraphModuleDeserializer()
    deserializer._parse_sym_expr = cache(deserializer._parse_sym_expr)
    general = deserializer.deserialize_tensor_meta

    def tensor(meta: Any) -> FakeTensor:
        axes = [axis.value for axis in (*meta.sizes, *meta.strides)]
        if meta.device.type != "cpu" or not all(type(axis) is int for axis in axes):
            return general(meta)
        rank = len(meta.sizes)
        dtype = getattr(torch, schema.DTYPES[meta.dtype][0])
        empty = torch.empty_strided(axes[:rank], axes[rank:], dtype=dtype, device="meta")
        mode = deserializer.fake_tensor_mode
        fake = mode.fake_tensor_converter.from_meta_and_device(mode, empty, torch.device("cpu"))
        return fake.requires_grad_() if meta.requires_grad else fake

    deserializer.deserialize_tensor_meta = tensor
    return deserializer


def deserialize(
    program: schema.Program,
    weights: dict[str, torch.Tensor],
    constants: dict[str, torch.Tensor],
    samples: tuple[tuple[Any, ...], dict[str, Any]] | None,
    place: Callable[[schema.Device], torch.device],
) -> ExportedProgram:
    """Build a validated program. torch gets objects, never bytes that it could unpickle."""
    module = _Dataclasses(place).converter(torch_schema.GraphModule)(program["graph_module"])
    ranges: dict[str, Any] = {
        name: ValueRanges(
            -int_oo if bounds["min_val"] is None else bounds["min_val"],
            int_oo if bounds["max_val"] is None else bounds["max_val"],
        )
        for name, bounds in program["range_constraints"].items()
    }
    with _ONE_AT_A_TIME:
        deserializer = _quick_deserializer()
        parts = deserializer.deserialize(module, weights, constants, samples, ranges)
    # torch files the range of a derived size, such as 2*s0, among those of symbols, and then
    # cannot trace the program again. The symbol's own range implies it.
    known = deserializer.shape_env.var_to_range
    for size in [size for size in known if not size.is_Symbol]:
        del known[size]
    # As after an export. Operators without a shape function, such as fake_quantize, need it.
    deserializer.fake_tensor_mode.allow_fallback_kernels = True
    symbols = parts.names_to_symbols
    result = ExportedProgram(
        root=parts.graph_module,
        graph=parts.graph_module.graph,
        graph_signature=parts.signature,
        state_dict=parts.state_dict,
        range_constraints={symbols[name]: ranges[name] for name in ranges if name in symbols},
        module_call_graph=parts.module_call_graph,
        example_inputs=parts.example_inputs,
        constants=parts.constants,
        verifiers=[load_verifier(name) for name in program.get("verifiers", [])],
    )
    result._guards_code = program.get("guards_code", [])
    return result


def serialize(program: ExportedProgram) -> tuple[bytes, bytes]:
    """The graph as JSON, and the sample inputs."""
    # torch would pickle the weights too, and older releases have no switch for that.
    hollow, nothing = copy.copy(program), torch.nn.Parameter(torch.empty(0))
    hollow._state_dict = dict.fromkeys(program.state_dict, nothing)
    hollow._constants = dict.fromkeys(program.constants, nothing.data)
    hollow._example_inputs = without_classes(program.example_inputs)
    # torch also sorts a deep copy of the graph and discards it, which is most of the time.
    with _ONE_AT_A_TIME, patch.object(torch_serde, "canonicalize"):
        artifact = torch_serde.serialize(hollow)
    return artifact.exported_program, artifact.example_inputs


def describe_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    return torch_serde._dataclass_to_dict(torch_serde.serialize_tensor_meta(tensor))
