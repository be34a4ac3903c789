"""The JSON inside an archive, with the rule for every field that torch interprets.

torch checks no types when it loads. Only what is declared here reaches it: other fields are
dropped, among them `source_fn_stack`, whose text torch would follow from attribute to attribute.
"""

from functools import cache
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from graphlathe.archive import grammar

SCHEMA_MAJOR = 8
# torch's number for a dtype -> its name and its size in bytes.
DTYPES = {
    1: ("uint8", 1),
    2: ("int8", 1),
    3: ("int16", 2),
    4: ("int32", 4),
    5: ("int64", 8),
    6: ("float16", 2),
    7: ("float32", 4),
    8: ("float64", 8),
    9: ("complex32", 4),
    10: ("complex64", 8),
    11: ("complex128", 16),
    12: ("bool", 1),
    13: ("bfloat16", 2),
    28: ("uint16", 2),
    29: ("float8_e4m3fn", 1),
    30: ("float8_e5m2", 1),
    31: ("float8_e4m3fnuz", 1),
    32: ("float8_e5m2fnuz", 1),
    33: ("float8_e8m0fnu", 1),
    34: ("uint32", 4),
    35: ("uint64", 8),
}
STRIDED = 7


def _one_field(value: Any) -> Any:
    if len(value) != 1:
        raise ValueError("must have exactly one field")
    return value


def _known_dtype(number: int) -> int:
    if number not in DTYPES:
        raise ValueError(f"{number} is not a known dtype")
    return number


def _no_custom_objects(_: Any) -> None:
    raise ValueError("custom objects (torchbind) are pickled, so they cannot be loaded safely")


_choice = with_config(ConfigDict(extra="forbid"))
ONE = AfterValidator(_one_field)

Int = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Float = float | Literal["Infinity", "-Infinity", "NaN"]
Name = Annotated[str, AfterValidator(grammar.identifier)]
OptionalName = Annotated[str, AfterValidator(grammar.argument_name)]
Plain = Annotated[str, AfterValidator(grammar.plain)]
Printable = Annotated[str, AfterValidator(grammar.printable)]
Path = Annotated[str, AfterValidator(grammar.attribute_path)]
Dtype = Annotated[int, AfterValidator(_known_dtype)]
Layout = Annotated[int, Field(ge=1, le=STRIDED)]
CustomObject = Annotated[Any, AfterValidator(_no_custom_objects)]


class Device(TypedDict):
    type: Literal["cpu", "cuda", "mps", "xpu", "meta"]
    index: NotRequired[Annotated[int, Field(ge=0, lt=128)] | None]


@_choice
class Hint(TypedDict, total=False):
    as_int: Int
    as_bool: bool
    as_float: Float


class Expression(TypedDict):
    expr_str: Annotated[str, AfterValidator(grammar.expression)]
    hint: NotRequired[Annotated[Hint, ONE] | None]


@_choice
class _Symbolic(Hint, total=False):
    as_expr: Expression


@_choice
class _Size(TypedDict, total=False):
    as_int: Annotated[int, Field(ge=0, lt=2**63)]
    as_expr: Expression


@_choice
class _Scalar(Hint, total=False):
    as_name: Name


Symbolic = Annotated[_Symbolic, ONE]
Size = Annotated[_Size, ONE]
Scalar = Annotated[_Scalar, ONE]


class TensorMeta(TypedDict):
    dtype: Dtype
    sizes: Annotated[list[Size], Field(max_length=64)]
    strides: Annotated[list[Size], Field(max_length=64)]
    storage_offset: Size
    requires_grad: bool
    device: Device
    layout: Layout


class Value(TypedDict):
    name: Name


@_choice
class _OptionalTensor(TypedDict, total=False):
    as_tensor: Value
    as_none: bool


class Subgraph(TypedDict):
    name: Name
    graph: "Graph"


class Complex(TypedDict):
    real: Float
    imag: Float


@_choice
class _Argument(_OptionalTensor, Hint, total=False):
    as_tensors: list[Value]
    as_nested_tensors: list[list[Value]]
    as_optional_tensor: Annotated[_OptionalTensor, ONE]
    as_optional_tensors: list[Annotated[_OptionalTensor, ONE]]
    as_ints: list[Int]
    as_int_lists: list[list[Int]]
    as_floats: list[Float]
    as_float_lists: list[list[Float]]
    as_bools: list[bool]
    as_complex: Complex
    as_string: str
    as_strings: list[str]
    as_sym_int: Scalar
    as_sym_ints: list[Scalar]
    as_sym_float: Scalar
    as_sym_floats: list[Scalar]
    as_sym_bool: Scalar
    as_sym_bools: list[Scalar]
    as_scalar_type: Dtype
    as_memory_format: Annotated[int, Field(ge=1, le=4)]
    as_layout: Layout
    as_device: Device
    as_graph: Subgraph
    as_operator: str
    as_string_to_argument: "dict[Plain, Argument]"
    as_custom_obj: CustomObject


@_choice
class _Constant(Hint, total=False):
    as_none: bool
    as_string: Plain


@_choice
class _Port(_Constant, total=False):
    """What a graph takes or returns."""

    as_tensor: Value
    as_sym_int: Scalar
    as_sym_float: Scalar
    as_sym_bool: Scalar
    as_custom_obj: CustomObject


Argument = Annotated[_Argument, ONE]
Port = Annotated[_Port, ONE]


class NamedArgument(TypedDict):
    name: OptionalName
    arg: Argument
    kind: NotRequired[Annotated[int, Field(ge=0, le=2)] | None]


class Metadata(TypedDict, total=False):
    stack_trace: str
    nn_module_stack: Printable
    torch_fn: Printable
    custom: Annotated[str, AfterValidator(grammar.json_text)]


class Node(TypedDict):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Argument]
    metadata: Metadata
    is_hop_single_tensor_return: NotRequired[bool | None]
    name: NotRequired[OptionalName | None]


class Graph(TypedDict):
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    tensor_values: dict[Name, TensorMeta]
    sym_int_values: dict[Name, Symbolic]
    sym_bool_values: dict[Name, Symbolic]
    sym_float_values: NotRequired[dict[Name, Symbolic]]
    is_single_tensor_return: NotRequired[bool]
    custom_obj_values: NotRequired[dict[str, CustomObject]]


class UserValue(TypedDict):
    arg: Port


class Token(TypedDict):
    arg: Value


class Parameter(Token):
    parameter_name: Path


class BufferWrite(Token):
    buffer_name: Path


class Buffer(BufferWrite):
    persistent: bool


class TensorConstant(Token):
    tensor_constant_name: Path


class InputWrite(Token):
    user_input_name: Name


class ConstantInput(TypedDict):
    name: OptionalName
    value: Annotated[_Constant, ONE]


@_choice
class InputSpec(TypedDict, total=False):
    user_input: UserValue
    parameter: Parameter
    buffer: Buffer
    tensor_constant: TensorConstant
    constant_input: ConstantInput
    token: Token
    custom_obj: CustomObject


@_choice
class OutputSpec(TypedDict, total=False):
    user_output: UserValue
    buffer_mutation: BufferWrite
    parameter_mutation: Parameter
    user_input_mutation: InputWrite
    token: Token


class Signature(TypedDict):
    input_specs: list[Annotated[InputSpec, ONE]]
    output_specs: list[Annotated[OutputSpec, ONE]]


class CallSignature(TypedDict):
    inputs: list[Port]
    outputs: list[Port]
    in_spec: str
    out_spec: str
    forward_arg_names: NotRequired[list[Name] | None]


class Call(TypedDict):
    fqn: Path
    signature: NotRequired[CallSignature | None]


class NamedTupleFields(TypedDict):
    field_names: list[Name]


class GraphModule(TypedDict):
    graph: Graph
    signature: Signature
    module_call_graph: Annotated[list[Call], Field(min_length=1)]
    metadata: NotRequired[Metadata]
    treespec_namedtuple_fields: NotRequired[dict[Path, NamedTupleFields]]


class Range(TypedDict):
    min_val: Int | None
    max_val: Int | None


class Version(TypedDict):
    major: Int
    minor: Int


class Header(TypedDict):
    schema_version: Version
    torch_version: NotRequired[Annotated[Plain, Field(max_length=100)]]


class Program(Header):
    graph_module: GraphModule
    opset_version: dict[Plain, Int]
    range_constraints: dict[Annotated[str, AfterValidator(grammar.range_key)], Range]
    verifiers: NotRequired[list[Name]]
    guards_code: NotRequired[list[Annotated[str, AfterValidator(grammar.guard)]]]


class Payload(TypedDict):
    path_name: Plain
    is_param: bool
    use_pickle: bool
    tensor_meta: TensorMeta | None


class Payloads(TypedDict):
    config: dict[Path, Payload]


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def parse(shape: type, data: bytearray) -> Any:
    """Raises pydantic's `ValidationError`."""
    return _adapter(shape).validate_json(data, strict=True)
