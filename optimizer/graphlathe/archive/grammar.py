"""The text that torch pastes into source code or evaluates, and the little of it that is allowed.

Each check returns the text to use, or raises `ValueError` with the reason.
"""

import ast
import json
import keyword
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

MAX_SYMBOL_INDEX = 1_000_000  # torch counts up to a symbol's index, one step at a time
_MAX_FORMULA_LENGTH = 100_000
_MAX_EXPONENT = 64
_MAX_BITS = 1 << 16
_WORD = 64

_SYMBOL = re.compile(r"[a-z]+[0-9]{1,7}")
_DECIMAL = re.compile(r"-?[0-9]{1,400}(\.[0-9]{0,400})?(e[-+]?[0-9]{1,3})?")
_EXPRESSION_CONSTANTS = {"true", "false", "oo", "int_oo"}
_EXPRESSION_POWERS = {"Pow", "PowByNatural", "FloatPow", "LShift", "RShift"}
_EXPRESSION_FUNCTIONS = re.compile(
    "Integer|Rational|Add|Mul|Max|Min|Abs|And|Or|Not|Piecewise|ExprCondPair|Equality|Unequality"
    "|(Strict)?(Less|Greater)Than|FloorDiv|ModularIndexing|Where|PythonMod|Mod|CleanDiv|CeilDiv"
    "|(Ceil|Floor|Trunc|Round)ToInt|(Float|Int)TrueDiv|IsNonOverlappingAndDenseIndicator"
    "|TruncToFloat|RoundDecimal|ToFloat|Identity|floor|ceiling"
    "|(OpaqueUnaryFn|BitwiseFn)_[a-z0-9_]+"
)
_GUARD_CONSTANTS = {"inf", "math.inf", "math.nan"}
_GUARD_METHODS = {"size", "stride", "storage_offset"}
_GUARD_FUNCTIONS = re.compile(
    r"abs|min|max|round|int|float|IsNonOverlappingAndDenseIndicator"
    r"|cast_symbool_to_symint_guardless|torch\.(sym_(float|int|max|min|not|ite)|_sym_sqrt)"
    r"|math\.(floor|ceil|trunc|sqrt|log|log2|exp|isnan|isinf|a?(sin|cos|tan)h?)"
)


def _refuse(text: str, reason: str) -> ValueError:
    return ValueError(f"{text[:120]!r} {reason}")


def _is_dunder(name: str) -> bool:
    # Python normalizes identifiers, so a full-width underscore counts as an underscore.
    name = unicodedata.normalize("NFKC", name)
    return name.startswith("__") and name.endswith("__")


def printable(text: str) -> str:
    if not text.isprintable():
        raise _refuse(text, "holds control characters")
    return text


def plain(text: str) -> str:
    """Text that stays text between quotes."""
    if "'" in text or '"' in text or "\\" in text:
        raise _refuse(text, "holds quotes or backslashes, which torch would paste into code")
    return printable(text)


def argument_name(text: str) -> str:
    """May be empty, or a keyword: `aten.uniform_` has an argument called `from`."""
    if text and (not text.isidentifier() or _is_dunder(text)):
        raise _refuse(text, "is not a plain Python name")
    return text


def identifier(text: str) -> str:
    if not text or keyword.iskeyword(text):
        raise _refuse(text, "is not a plain Python name")
    return argument_name(text)


def attribute_path(text: str) -> str:
    if any(map(_is_dunder, text.split("."))):
        raise _refuse(text, "names a special attribute")
    return plain(text)


def range_key(text: str) -> str:
    """A key such as `s77 + 1` is only ever compared, but a symbol's index drives a loop."""
    index = re.match(r"z?uf?([\d\s_+-]+)\Z", text)
    if index and int(index[1]) > MAX_SYMBOL_INDEX:
        raise _refuse(text, f"has an index above {MAX_SYMBOL_INDEX:,}")
    return plain(text)


def json_text(text: str) -> str:
    _load_json(text)
    return text


def _load_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise _refuse(text, "is nested too deeply") from None


@lru_cache(maxsize=4096)
def expression(text: str) -> str:
    """A symbolic size, which `sympy.sympify` will evaluate."""
    return _formula(text, "a symbolic size", _expression_bits)


def guard(text: str) -> str:
    """A condition on the inputs, which `.module()` will execute."""
    return _formula(text, "a guard on input sizes", _guard_bits)


def _formula(text: str, what: str, bits: Any) -> str:
    """`bits` refuses what the grammar lacks, and bounds the size of the value, to stop 9**9**9."""
    if len(text) > _MAX_FORMULA_LENGTH:
        raise _refuse(text, f"is longer than {_MAX_FORMULA_LENGTH:,} characters")
    try:
        tree = ast.parse(text, mode="eval").body
        if bits(tree) > _MAX_BITS:
            raise ValueError("its value is too large")
        return ast.unparse(tree)  # so that comments and line breaks cannot hide anything
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise _refuse(text, f"is not {what}: {error}") from None


def _not_allowed(node: ast.AST) -> ValueError:
    return ValueError(f"{ast.unparse(node)[:60]!r} is not allowed there")


def _number(node: ast.expr) -> float | None:
    """The value of a literal, however it is spelled."""
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), operand) if (inner := _number(operand)) is not None:
            return -inner
        case ast.Call(ast.Name("Integer" | "Rational"), [first, *rest]):
            whole = all(isinstance(_number(part), int) for part in rest)
            return _number(first) if whole else None
        case ast.Call(ast.Name("Float"), [ast.Constant(str() as digits)]):
            return float(digits)
    return None


def _power_bits(base: int, exponent: ast.expr, exponent_bits: int) -> int:
    literal = _number(exponent)
    if literal is not None and abs(literal) <= _MAX_EXPONENT:
        return max(base, _WORD) * (int(abs(literal)) + 1)
    names_a_size = any(
        isinstance(part, ast.Name) and part.id in ("L", "Symbol") for part in ast.walk(exponent)
    )
    if not names_a_size or exponent_bits > 2 * _WORD:
        raise ValueError("its exponent is too large")
    return max(base, _WORD) * _MAX_EXPONENT


def _expression_bits(node: ast.expr) -> int:
    match node:
        case ast.Constant(int() as value):
            return value.bit_length()
        case ast.Name(name) if name in _EXPRESSION_CONSTANTS:
            return 1
        case ast.UnaryOp(ast.USub(), operand):
            return _expression_bits(operand)
        case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str() as text)], named):
            spelled = (_SYMBOL if kind == "Symbol" else _DECIMAL).fullmatch(text)
            if spelled and all(map(_is_small_keyword, named)):
                return _WORD
        case ast.Call(ast.Name(name), [base, exponent], []) if name in _EXPRESSION_POWERS:
            return _power_bits(_expression_bits(base), exponent, _expression_bits(exponent))
        case ast.Call(ast.Name(name), arguments, []) if _EXPRESSION_FUNCTIONS.fullmatch(name):
            sizes = [_expression_bits(argument) for argument in arguments]
            return sum(sizes) if name == "Mul" else max(sizes, default=0) + 1
    raise _not_allowed(node)


def _is_small_keyword(item: ast.keyword) -> bool:
    match item:
        case ast.keyword(str() as name, ast.Constant(int() as value)):
            return not name.startswith("_") and value <= 1024
    return False


def _guard_bits(node: ast.expr) -> int:
    match node:
        case ast.Constant(int() as value):
            return value.bit_length()
        case ast.Constant(float()):
            return _WORD
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _GUARD_CONSTANTS:
            return _WORD
        case ast.BinOp(left, ast.Pow() | ast.LShift(), right):
            return _power_bits(_guard_bits(left), right, _guard_bits(right))
        case ast.BinOp(left, ast.Mult(), right):
            return _guard_bits(left) + _guard_bits(right)
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            return max(map(_guard_bits, parts)) + 1
        case ast.Call(function, arguments, []) if _GUARD_FUNCTIONS.fullmatch(ast.unparse(function)):
            return max(map(_guard_bits, arguments), default=0) + 1
        case ast.Subscript() | ast.Call() if _reads_an_input(node):
            return _WORD
    raise _not_allowed(node)


def _reads_an_input(node: ast.expr) -> bool:
    """Such as `L['batch']['views'][0].size()[2]`."""
    match node:
        case ast.Name("L"):
            return True
        case ast.Subscript(inner, ast.Constant(str() as key)):
            plain(key)
            return _reads_an_input(inner)
        case ast.Subscript(inner, index) if isinstance(index, ast.Constant | ast.UnaryOp):
            literal = index.operand if isinstance(index, ast.UnaryOp) else index
            is_integer = isinstance(literal, ast.Constant) and isinstance(literal.value, int)
            return is_integer and _reads_an_input(inner)
        case ast.Call(ast.Attribute(inner, method), [] | [ast.Constant(int())], []):
            return method in _GUARD_METHODS and _reads_an_input(inner)
    return False


def containers(spec: str) -> Iterator[tuple[str, Any, int]]:
    """Check a serialized pytree spec, and yield each container's type name, context and depth."""
    match _load_json(spec):
        case [1, root]:
            pending = [(root, 1)]
        case _:
            raise _refuse(spec, "is not a description of inputs or outputs")
    while pending:
        tree, depth = pending.pop()
        match tree:
            case {"type": None, "context": None, "children_spec": []}:
                continue
            case {"type": "collections.namedtuple", "context": str(name), "children_spec": list()}:
                yield tree["type"], attribute_path(name), depth
            case {"type": str(name), "context": str(context), "children_spec": list()} if (
                name != "collections.defaultdict"
            ):
                yield attribute_path(name), _context(context), depth
            case {"type": str(name)}:
                raise _refuse(name, "cannot be loaded safely: use a tuple, list or dict")
            case _:
                raise _refuse(spec, "is not a description of inputs or outputs")
        pending += [(child, depth + 1) for child in tree["children_spec"]]


def _context(text: str) -> Any:
    """Keys and field names. An object here would be an enum, whose module torch imports."""
    context = _load_json(text)
    pending = [context]
    while pending:
        match pending.pop():
            case list(items):
                pending += items
            case str(key):
                plain(key)
            case dict():
                raise _refuse(text, "has keys that are not strings or integers")
    return context


def field_names(context: Any, count: int) -> Sequence[Any]:
    """A container's keys, or else its positions."""
    # A registered dataclass lists its fields first, and then those that are None.
    for names in (context, context[0] if isinstance(context, list) and context else None):
        if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
            continue
        if len(set(names)) == len(names) == count:
            return names
    return range(count)
