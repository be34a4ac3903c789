"""What the lowering of one graph has made so far, and what an operator's lowering may ask of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node

from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import BOOL, F32, I8, I16, I32, I64, U8, Type, Value
from graphlathe.backends.native.kernels.general import general
from graphlathe.backends.native.kernels.step import Sink, Step
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors import indices
from graphlathe.backends.native.tensors.expressions import Buffer, number
from graphlathe.backends.native.tensors.indices import Index, Size
from graphlathe.backends.native.tensors.tensor import Indices, Place, Tensor
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import constant, module_path, shape, short_name
from graphlathe.support import torch_private as private

TYPES = {
    **{torch.float32: F32, torch.bool: BOOL, torch.uint8: U8},
    **{torch.int64: I64, torch.int32: I32, torch.int16: I16, torch.int8: I8},
}
_LARGE_TABLE = 2**14


@dataclass
class Pending:
    """A kernel's result, before it is known what else can be done as it is written."""

    shape: Indices
    order: Sequence[int]
    # Makes the step, given what to do with the results, which have the operator's own indices.
    build: Callable[[Sink], Step]
    # The axis that the kernel's vectors run along.
    axis: int = field(init=False)

    def __post_init__(self) -> None:
        self.axis = self.order[-1]

    def then(self, change: Callable[[Writer, Indices, Value], Value]) -> "Pending":
        def build(sink: Sink) -> Step:
            return self.build(
                Sink(lambda code, at, x: sink(code, at, change(code, at, x)), sink.slow)
            )

        return Pending(self.shape, self.order, build)


@dataclass(frozen=True)
class Codes:
    """The unsigned bytes behind a dequantized tensor."""

    codes: Tensor
    scale: float
    zero: int
    # A scale and a zero point for each row, in place of those.
    grids: Tensor | None = None


# By an operator's name. Each takes the state and the node, then the operator's arguments in order.
Lowering = Callable[..., Any]
LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


class State:
    def __init__(
        self,
        graph: Graph,
        isa: InstructionSet,
        symbols: Sequence[sympy.Symbol],
        choices: Mapping[str, int] = {},
    ) -> None:
        """`symbols` are the sizes that a call gives. `choices` pick among the options of a site."""
        self.graph, self.isa, self._choices = graph, isa, choices
        self.steps: list[Step] = []
        # The names of each site's options.
        self.sites: dict[str, list[str]] = {}
        self.node: Node | None = None
        # The nodes that may write into their first operand, with its place.
        self.overwrites: dict[Node, Place] = {}
        # Memory that only this node's result is in, so that its last reader may write into it.
        self.filled: dict[Node, Place] = {}
        # The site of the node at hand. Copies that its option needs count towards its time.
        self.site: str | None = None
        self.codes: dict[Tensor, Codes] = {}
        # For a tensor with zeros around it, its inside and the zeros ahead of that on each axis.
        self.margins: dict[Tensor, tuple[Tensor, Indices]] = {}
        self._sizes: dict[Any, Index] = {
            symbol: Size(graph.tuned(symbol), place).index for place, symbol in enumerate(symbols)
        }
        self._copies: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._constants: dict[Tensor, torch.Tensor] = {}
        self._weights: dict[Any, Tensor] = {}

    def size(self, size: Any) -> Index:
        """A product of sizes stays one, so that reshapes cancel. Any other formula is opaque."""
        size = private.expression(size)
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if size not in self._sizes:
            factors = sympy.factor(size).as_powers_dict() if size.is_integer else {size: 1}
            if len(factors) > 1 or set(factors.values()) != {1}:
                powers = (
                    self.size(base) for base, count in factors.items() for _ in range(int(count))
                )
                self._sizes[size] = math.prod(powers)
            else:
                self._sizes[size] = Size(self.graph.tuned(size), formula=self.formula(size)).index
        return self._sizes[size]

    def formula(self, size: Any) -> Index:
        """A number that the sizes give. Unlike a size, it may be negative."""
        size = private.expression(size)
        if isinstance(size, int | sympy.Integer) or (size.is_Symbol and size in self._sizes):
            return self.size(size)
        combine = next((f for kind, f in _FORMULAS.items() if isinstance(size, kind)), None)
        if combine is None:
            raise Decline(f"the size {size} is not known before it runs")
        parts = [
            self.size(x) if x.is_nonnegative and not size.is_Add else self.formula(x)
            for x in size.args
        ]
        if isinstance(size, sympy.Pow):
            return math.prod([parts[0]] * indices.tuned(parts[1]))
        found = parts[0]
        for part in parts[1:]:
            found = combine(found, part)
        return found

    def shape(self, node: Node) -> list[Index]:
        return [self.size(size) for size in shape(node)]

    def constant(self, held: torch.Tensor, order: Sequence[int] | None = None) -> Tensor:
        order = tuple(range(held.dim()) if order is None else order)
        # An expanded constant is stored once.
        least = held[tuple(slice(1 if step == 0 else None) for step in held.stride())]
        if least.numel() == 1:
            made = Tensor(
                held.shape, TYPES.get(held.dtype, F32), lambda at: number(least.item(), made.type)
            )
        elif (
            key := (held.data_ptr(), held.shape, held.stride(), held.dtype, order)
        ) in self._weights:
            return self._weights[key]
        else:
            buffer = Buffer(
                "constant",
                TYPES[held.dtype],
                least.numel(),
                "weight",
                data=lambda: least.permute(order),
            )
            made = self._weights[key] = Place.dense(buffer, least.shape, order).tensor.broadcast(
                held.shape
            )
        self._constants[made] = held
        return made

    def value_of(self, tensor: Tensor | None) -> torch.Tensor | None:
        """If it is a constant."""
        return None if tensor is None else self._constants.get(tensor)

    def known(self, node: Node) -> Tensor | None:
        held = constant(node)
        if held is None:
            return None
        readers = {short_name(reader) for reader in node.users}
        tied = readers == {"embedding", "linear"} and held.numel() > _LARGE_TABLE
        # A table that a linear layer reads too is stored once.
        return self.in_blocks(held) if tied and held.dtype == torch.float32 else self.constant(held)

    def in_blocks(self, table: torch.Tensor) -> Tensor:
        """A constant with a vector of its rows side by side, as a kernel reads them."""
        (*outer, rows, depth), lanes = table.shape, self.isa.lanes
        if (key := (table.data_ptr(), table.shape, table.stride())) in self._weights:
            return self._weights[key]

        def blocks() -> torch.Tensor:
            whole = torch.nn.functional.pad(table, (0, 0, 0, -rows % lanes))
            return whole.unflatten(-2, (-1, lanes)).mT

        shape = *outer, -(-rows // lanes), depth, lanes
        buffer = Buffer("table", F32, math.prod(shape), "weight", data=blocks)
        stored = Place.dense(buffer, shape, range(len(shape))).tensor
        self._weights[key] = stored.view(
            table.shape, lambda at: [*at[:-2], at[-2] // lanes, at[-1], at[-2] % lanes]
        )
        return self._weights[key]

    def allocate(self, shape: Indices, kind: Type, order: Sequence[int], gap: int = 0) -> Place:
        name = self.node.name if self.node else "copy"
        count = math.prod(size + gap * (axis == order[-1]) for axis, size in enumerate(shape))
        return Place.dense(Buffer(name, kind, count, gap=gap), shape, order)

    def compute(self, tensor: Tensor, place: Place) -> Tensor:
        if tensor.count != 0:
            self.add(general(tensor, place, self.isa.lanes))
        return place.tensor

    def copied(self, tensor: Tensor, gap: int = 0) -> Place:
        """Into memory of its own, with its axes in order."""
        place = self.allocate(tensor.shape, tensor.type, range(len(tensor.shape)), gap)
        self.compute(tensor, place)
        return place

    def add(self, step: Step) -> None:
        step.module = step.module or (module_path(self.node) if self.node else "")
        step.site = step.site or self.site
        self.steps.append(step)

    def stored(self, tensor: Tensor, fastest: int | None = None) -> Tensor:
        """In memory, with the axis `fastest`, if one is given, stepping through it."""
        order = tensor.order
        if fastest is not None:
            fastest %= len(order)
            order = (*(axis for axis in order if axis != fastest), fastest)
        if tensor.is_stored and (fastest is None or tensor.runs_along(fastest)):
            return tensor
        if (held := self.value_of(tensor)) is not None:
            return self.constant(held, order)
        if (tensor, order) not in self._copies:
            place = self.allocate(tensor.shape, tensor.type, order)
            self._copies[tensor, order] = self.compute(tensor, place)
        return self._copies[tensor, order]

    def pending(self, node: Node, order: Sequence[int], site: str, make: Any, own: Any) -> Pending:
        """`make` takes the kernel's sink, and `own` turns its indices into the operator's."""

        def build(sink: Sink) -> Step:
            step: Step = make(sink.at(own))
            step.site = site
            return step

        return Pending(self.shape(node), order, build)

    def wanted_fastest(self, node: Node) -> int | None:
        """The axis that steps through memory, if the node is an output."""
        return None

    def choose[Option](self, site: str, options: Sequence[Option]) -> Option:
        """The first is the cost model's."""
        self.site, self.sites[site] = site, list(map(str, options))
        return options[min(self._choices.get(site, 0), len(options) - 1)]


_FORMULAS: dict[Any, Callable[[Index, Index], Index]] = {
    sympy.Add: lambda left, right: left + right,
    sympy.Mul | sympy.Pow: lambda left, right: left * right,
    private.FloorDiv: lambda left, right: left // right,
    private.Mod | private.PythonMod | sympy.Mod: lambda left, right: left % right,
    private.Max | sympy.Max: indices.larger,
    private.Min | sympy.Min: indices.smaller,
}
