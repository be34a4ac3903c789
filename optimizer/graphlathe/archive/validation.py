"""Decide, without torch and without reading the weights, whether an archive is safe to load."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from graphlathe.archive import grammar, operators, schema
from graphlathe.archive.container import HOW_TO_EXPORT, Container, open_container
from graphlathe.errors import InvalidProgram
from graphlathe.limits import Limits
from graphlathe.support.aliases import StrPath
from graphlathe.support.wording import cause

PLAIN_CONTAINERS = {
    "builtins.tuple",
    "builtins.list",
    "builtins.dict",
    "collections.OrderedDict",
    "torch.Size",
    "torch.fx.immutable_collections.immutable_list",
    "torch.fx.immutable_collections.immutable_dict",
}
_JSON_VALUES_PER_NODE = 250


class ValueInfo(BaseModel):
    """An input or an output."""

    name: str
    dtype: str = Field(description="A tensor's dtype, or int, float, bool, string or none.")
    shape: list[int | str] | None = Field(
        default=None, description="Dynamic sizes by their symbols."
    )


class ArchiveInfo(BaseModel):
    torch_version: str
    device: Literal["cpu", "cuda"]
    nodes: int
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    operators: dict[str, int] = Field(
        description="Calls of each operator, such as aten.add.Tensor."
    )
    custom_operators: list[str]
    weight_bytes: int
    has_sample_inputs: bool


@dataclass
class Contents:
    """What passed validation. Payload paths name entries of the container."""

    info: ArchiveInfo
    program: schema.Program
    targets: list[str]
    weights: dict[str, schema.Payload]
    constants: dict[str, schema.Payload]
    samples: str | None
    device_type: str


def validate(
    path: StrPath,
    limits: Limits | None = None,
    custom_namespaces: Collection[str] | None = None,
) -> ArchiveInfo:
    """Describe a .pt2 file, or raise `InvalidProgram` or `LimitExceeded`.

    With `custom_namespaces` None, custom operators are only listed, and the reader decides.
    """
    limits = limits or Limits()
    with open_container(path, limits) as container:
        return examine(container, limits, custom_namespaces).info


def examine(
    container: Container, limits: Limits, custom_namespaces: Collection[str] | None = None
) -> Contents:
    name = _program_name(container)
    program: schema.Program = _parse(container, f"models/{name}.json", schema.Program, limits)
    _check_version(program)
    module = program["graph_module"]
    census = _Census(limits)
    census.visit(module["graph"], depth=0)
    custom = [target for target in census.targets if operators.is_custom(target, custom_namespaces)]
    _check_calls(module, limits)

    weights = _payloads(container, "weights", name, limits)
    constants = _payloads(container, "constants", name, limits)
    _check_signature(module, weights.keys() | constants.keys())
    stored = {payload["path_name"] for payload in (*weights.values(), *constants.values())}
    samples = f"data/sample_inputs/{name}.pt"
    has_samples = samples in container.entries and container.size(samples) > 0
    device_type = min(census.devices - {"cpu", "meta"}, default="cpu")

    graph, signature = module["graph"], module["signature"]
    inputs = [
        _describe(spec["user_input"]["arg"], graph)
        if "user_input" in spec
        else _describe(spec["constant_input"]["value"], graph, spec["constant_input"]["name"])
        for spec in signature["input_specs"]
        if "user_input" in spec or "constant_input" in spec
    ]
    outputs = [
        _describe(spec["user_output"]["arg"], graph)
        for spec in signature["output_specs"]
        if "user_output" in spec
    ]
    info = ArchiveInfo(
        torch_version=program.get("torch_version", "unknown"),
        device="cuda" if device_type == "cuda" else "cpu",
        nodes=census.nodes,
        inputs=inputs,
        outputs=outputs,
        operators={_short(target): count for target, count in census.targets.most_common()},
        custom_operators=sorted(map(_short, custom)),
        weight_bytes=sum(map(container.size, stored)),
        has_sample_inputs=has_samples,
    )
    return Contents(
        info,
        program,
        list(census.targets),
        weights,
        constants,
        samples if has_samples else None,
        device_type,
    )


def _short(target: str) -> str:
    return target.removeprefix("torch.ops.")


def _program_name(container: Container) -> str:
    expected = {"archive_format": b"pt2", "archive_version": b"0", "byteorder": b"little"}
    for entry, value in expected.items():
        if container.size(entry) > 64 or container.read(entry).strip() != value:
            raise InvalidProgram(f"The archive's {entry} is not {value.decode()}. {HOW_TO_EXPORT}")
    models = [entry for entry in container.entries if entry.startswith("models/")]
    if len(models) != 1:
        raise InvalidProgram(f"The archive holds {len(models)} programs, not one. {HOW_TO_EXPORT}")
    return models[0].removeprefix("models/").removesuffix(".json")


def _parse(container: Container, entry: str, shape: type, limits: Limits) -> Any:
    limits.check("graph_bytes", container.size(entry))
    data = container.read(entry)
    # Counting is far cheaper than parsing, in time and above all in memory.
    limits.check("nodes", data.count(b'"target":'))
    limits.check("nodes", sum(map(data.count, b",[{")) // _JSON_VALUES_PER_NODE - 1000)
    try:
        return schema.parse(shape, data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    if "recursion" in first["msg"].lower():
        raise limits.exceeded("nesting")
    if shape is schema.Program and first["type"] != "json_invalid":
        _check_version(_parse(container, entry, schema.Header, limits))
    place = ".".join(repr(part)[:60].strip("'") for part in first["loc"][-8:])
    reason = cause(first)
    if first["type"] == "extra_forbidden":
        reason = "Graphlathe does not load this kind of value"
    raise InvalidProgram(f"The program cannot be loaded: {reason} (in {entry[:80]}, at {place}).")


def _check_version(header: schema.Header) -> None:
    major = header["schema_version"]["major"]
    if major != schema.SCHEMA_MAJOR:
        age = "old" if major < schema.SCHEMA_MAJOR else "new"
        raise InvalidProgram(
            f"This program is too {age}: torch {header.get('torch_version', 'of unknown version')} "
            f"saved it with schema {major}, not {schema.SCHEMA_MAJOR}. {HOW_TO_EXPORT}"
        )


class _Census:
    """Counts what a graph and its subgraphs hold, and stops at the first limit."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.nodes = 0
        self.targets: Counter[str] = Counter()
        self.devices: set[str] = set()

    def visit(self, graph: schema.Graph, depth: int) -> None:
        self.limits.check("nesting", depth)
        self.nodes += len(graph["nodes"])
        self.limits.check("nodes", self.nodes)
        for meta in graph["tensor_values"].values():
            _check_tensor(meta, self.limits)
            self.devices.add(meta["device"]["type"])
        for node in graph["nodes"]:
            self.targets[node["target"]] += 1
            self._arguments((named["arg"] for named in node["inputs"]), depth)
            self._arguments(node["outputs"], depth)

    def _arguments(self, arguments: Iterable[schema.Argument], depth: int) -> None:
        for argument in arguments:
            if "as_graph" in argument:
                self.visit(argument["as_graph"]["graph"], depth + 1)
            elif "as_operator" in argument:
                self.targets[argument["as_operator"]] += 1
            elif "as_string_to_argument" in argument:
                self.limits.check("nesting", depth + 1)
                self._arguments(argument["as_string_to_argument"].values(), depth + 1)


def _sample_size(size: schema.Size) -> int:
    if "as_int" in size:
        return size["as_int"]
    hint = size["as_expr"].get("hint") or {}
    return abs(hint.get("as_int", 1))


def _check_tensor(meta: schema.TensorMeta, limits: Limits) -> None:
    if len(meta["sizes"]) != len(meta["strides"]):
        raise InvalidProgram(
            "The program declares a tensor whose sizes and strides differ in rank."
        )
    elements = math.prod(map(_sample_size, meta["sizes"]))
    limits.check("tensor_bytes", elements * schema.DTYPES[meta["dtype"]][1])


def _check_calls(module: schema.GraphModule, limits: Limits) -> None:
    root = module["module_call_graph"][0].get("signature")
    if root is None:
        raise InvalidProgram(f"The program does not say how it is called. {HOW_TO_EXPORT}")
    try:
        for call in module["module_call_graph"]:
            if signature := call.get("signature"):
                for spec in signature["in_spec"], signature["out_spec"]:
                    for _, _, depth in grammar.containers(spec):
                        limits.check("nesting", depth)
        for kind, context, depth in grammar.containers(root["in_spec"]):
            if kind == "collections.namedtuple":
                raise ValueError("an input is a named tuple; pass a plain tuple or a dict instead")
            # The names of keyword arguments and of a class's fields become source code.
            if depth <= 2:
                for key in context if isinstance(context, list) else [context] * bool(context):
                    grammar.identifier(str(key))
            elif kind not in PLAIN_CONTAINERS:
                for key in re.findall(r'"((?:[^"\\]|\\.)*)"', json.dumps(context)):
                    grammar.identifier(key)
    except ValueError as error:
        raise InvalidProgram(
            f"The program's inputs or outputs cannot be loaded: {error}."
        ) from None


def _payloads(
    container: Container, kind: str, name: str, limits: Limits
) -> dict[str, schema.Payload]:
    folder, prefix = f"data/{kind}", "weight" if kind == "weights" else "tensor"
    entry = f"{folder}/{name}_{kind}_config.json"
    payloads: dict[str, schema.Payload] = _parse(container, entry, schema.Payloads, limits)[
        "config"
    ]
    for path, payload in payloads.items():
        meta, label = payload["tensor_meta"], repr(path[:200])
        raw = re.fullmatch(rf"{prefix}_\d+", payload["path_name"]) and not payload["use_pickle"]
        if not raw or meta is None or meta["layout"] != schema.STRIDED:
            raise InvalidProgram(
                f"{label} is not a plain tensor. Tensor subclasses and custom objects are pickled, "
                "so they cannot be loaded safely. Convert it before exporting."
            )
        if any(
            "as_int" not in n for n in (*meta["sizes"], *meta["strides"], meta["storage_offset"])
        ):
            raise InvalidProgram(f"{label} is stored with a symbolic size.")
        _check_tensor(meta, limits)
        payload["path_name"] = f"{folder}/{payload['path_name']}"
        sizes, strides, offset = geometry(meta)
        last = offset + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
        needed = (last + 1) * schema.DTYPES[meta["dtype"]][1] if all(sizes) else 0
        stored = container.size(payload["path_name"])
        if needed and not stored:
            raise InvalidProgram(
                f"{label} has no data: the model had fake or meta tensors when it was exported. "
                "Load its weights and export again."
            )
        if needed > stored:
            raise InvalidProgram(f"{label} needs {needed:,} bytes, but only {stored:,} are stored.")
    return payloads


def geometry(meta: schema.TensorMeta) -> tuple[list[int], list[int], int]:
    """The sizes, strides and offset of a stored tensor."""
    sizes, strides = ([n["as_int"] for n in axes] for axes in (meta["sizes"], meta["strides"]))
    return sizes, strides, meta["storage_offset"]["as_int"]


def _check_signature(module: schema.GraphModule, stored: set[str]) -> None:
    specs = module["signature"]["input_specs"]
    if len(specs) != len(module["graph"]["inputs"]):
        raise InvalidProgram("The program's signature does not match its graph.")
    for spec in specs:
        kind, fields = next(iter(spec.items()))
        path = fields.get(f"{kind}_name")  # type: ignore[attr-defined]
        if path is not None and path not in stored:
            raise InvalidProgram(f"The program reads {path[:200]!r}, which the archive lacks.")


def _describe(port: Any, graph: schema.Graph, name: str = "") -> ValueInfo:
    kind, value = next(iter(port.items()))
    if kind != "as_tensor":
        name = value.get("as_name", name) if isinstance(value, dict) else name
        return ValueInfo(name=name, dtype=kind.rpartition("_")[2])
    meta = graph["tensor_values"].get(value["name"])
    if meta is None:
        raise InvalidProgram(f"The program does not describe its tensor {value['name'][:200]!r}.")
    shape = [
        size["as_int"] if "as_int" in size else _symbols(size["as_expr"]["expr_str"])
        for size in meta["sizes"]
    ]
    return ValueInfo(name=value["name"], dtype=schema.DTYPES[meta["dtype"]][0], shape=shape)


def _symbols(expression: str) -> str:
    """`s0` for a lone symbol, `f(s0, s1)` for a size derived from others."""
    names = ", ".join(sorted(set(re.findall(r"Symbol\('(\w+)'", expression))))
    return names if expression.startswith("Symbol") else f"f({names})"
