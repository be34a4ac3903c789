"""Typed values of a function that is being written, with Python's operators."""

import struct
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphlathe.backends.native.code.builder import Builder


@dataclass(frozen=True)
class Type:
    name: str
    bits: int
    signed: bool = True
    lanes: int = 1

    def __str__(self) -> str:
        return self.name if self.lanes == 1 else f"<{self.lanes} x {self.name}>"

    def __mul__(self, lanes: int) -> "Type":
        return replace(self, lanes=lanes)

    @property
    def is_float(self) -> bool:
        return self.name == "float"

    @property
    def bytes(self) -> int:
        """Of one element in memory."""
        return -(-self.bits // 8)

    @property
    def suffix(self) -> str:
        """As the names of intrinsics spell it."""
        element = "f32" if self.is_float else "p0" if self.name == "ptr" else self.name
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def literal(self, number: Any) -> str:
        if self.is_float:
            bits = struct.pack(">d", _as_float32(float(number)))
            text = f"0x{bits.hex()}"
        else:
            half = 1 << self.bits - 1
            text = str((int(number) + half) % (2 * half) - half) if self.name != "ptr" else "null"
        return text if self.lanes == 1 else f"splat ({self.name} {text})"


def _as_float32(number: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    except OverflowError:
        return number * float("inf")


F32, POINTER, BOOL = Type("float", 32), Type("ptr", 64), Type("i1", 1, signed=False)
I64, I32, I16, I8 = (Type(f"i{bits}", bits) for bits in (64, 32, 16, 8))
U8 = replace(I8, signed=False)


def _arithmetic(signed: str, unsigned: str, floating: str, flip: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        left, right = self.code.alike(*((other, self) if flip else (self, other)))
        kind = left.type
        name = floating if kind.is_float else signed if kind.signed else unsigned
        result = BOOL * kind.lanes if "cmp" in name else kind
        return self.code.emit(result, f"{name} {left}, {right.text}")

    return method


def _both_ways(signed: str, unsigned: str, floating: str) -> tuple[Any, Any]:
    return _arithmetic(signed, unsigned, floating), _arithmetic(signed, unsigned, floating, True)


def _comparison(order: str) -> Any:
    return _arithmetic(f"icmp s{order}", f"icmp u{order}", f"fcmp o{order}")


class Value:
    """A number meets a value in the value's type, and a scalar meets a vector in every lane."""

    __slots__ = ("code", "text", "type")

    def __init__(self, code: "Builder", kind: Type, text: str) -> None:
        self.code, self.type, self.text = code, kind, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__, __radd__ = _both_ways("add", "add", "fadd")
    __sub__, __rsub__ = _both_ways("sub", "sub", "fsub")
    __mul__, __rmul__ = _both_ways("mul", "mul", "fmul")
    __truediv__, __rtruediv__ = _both_ways("", "", "fdiv")
    # These two round towards zero, as the hardware does.
    __floordiv__, __rfloordiv__ = _both_ways("sdiv", "udiv", "")
    __mod__, __rmod__ = _both_ways("srem", "urem", "frem")
    __and__, __rand__ = _both_ways("and", "and", "")
    __or__, __ror__ = _both_ways("or", "or", "")
    __xor__, __rxor__ = _both_ways("xor", "xor", "")
    __lshift__, __rshift__ = _arithmetic("shl", "shl", ""), _arithmetic("ashr", "lshr", "")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    equals = _arithmetic("icmp eq", "icmp eq", "fcmp oeq")
    differs = _arithmetic("icmp ne", "icmp ne", "fcmp une")

    def __neg__(self) -> "Value":
        return self.code.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.type.is_float:
            return self.code.intrinsic("fabs", self)
        return (self < 0).choose(-self, self)

    def choose(self, yes: Any, no: Any) -> "Value":
        yes, no = self.code.alike(yes, no, lanes=self.type.lanes)
        return self.code.emit(yes.type, f"select {self}, {yes}, {no}")

    def at_least(self, other: Any) -> "Value":
        """A NaN of its own stays, and one in `other` is ignored."""
        return (self < other).choose(other, self)

    def at_most(self, other: Any) -> "Value":
        return (self > other).choose(other, self)

    def times_plus(self, factor: Any, addend: Any) -> "Value":
        """With one rounding."""
        return self.code.intrinsic("fma", self, factor, addend)

    def to(self, kind: Type) -> "Value":
        """As PyTorch casts: a float to a narrow integer goes by way of a wide one."""
        kind, own = kind * self.type.lanes, self.type
        if kind.name == own.name:
            return Value(self.code, kind, self.text)
        if kind.bits == 1:
            return self.differs(0)
        if own.is_float and kind.bits < 32:
            return self.to(I32).to(kind)
        if own.is_float:
            whole = self.code.emit(kind, f"fptosi {self} to {kind}")
            return self.code.emit(kind, f"freeze {whole}")
        widen = "sitofp" if kind.is_float else "sext"
        widen = widen if own.signed else {"sitofp": "uitofp", "sext": "zext"}[widen]
        name = "trunc" if kind.bits < own.bits and not kind.is_float else widen
        return self.code.emit(kind, f"{name} {self} to {kind}")

    def bits_as(self, kind: Type) -> "Value":
        kind = kind * (self.type.bits * self.type.lanes // kind.bits)
        return self.code.emit(kind, f"bitcast {self} to {kind}")

    def lane(self, index: int) -> "Value":
        return self.code.emit(self.type * 1, f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, element: "Value") -> "Value":
        return self.code.emit(self.type, f"insertelement {self}, {element}, i32 {index}")

    def shuffled(self, order: list[int], other: "Value | None" = None) -> "Value":
        """Lanes past its own are those of `other`."""
        places = ", ".join(f"i32 {place}" for place in order)
        text = f"shufflevector {self}, {other or self}, {I32 * len(order)} <{places}>"
        return self.code.emit(self.type * len(order), text)

    def offset(self, count: Any, kind: Type = F32) -> "Value":
        """This pointer, so many elements further."""
        if isinstance(count, int) and not count:
            return self
        count = self.code.value(count, I64)
        text = f"getelementptr {I8 if kind.bits == 1 else kind.name}, {self}, {count}"
        return self.code.emit(POINTER * count.type.lanes, text)
