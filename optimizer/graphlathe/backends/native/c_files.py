"""The header and the example that let a C program call the object code."""

import math
import re

from jinja2 import Environment, PackageLoader, StrictUndefined

from graphlathe.backends.native.contents import CODE, WEIGHTS, Contents, Function, Port
from graphlathe.bundles.admission import size_of

_TYPES = {"float32": "float", "bool": "uint8_t"}
_TEMPLATES = Environment(
    loader=PackageLoader("graphlathe.backends.native"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["c_type"] = lambda port: _TYPES.get(port.dtype, f"{port.dtype}_t")
# Names come from the user's program, and must not end a comment or a string.
_TEMPLATES.filters["word"] = lambda name: re.sub(r"\W", "_", name, flags=re.ASCII)


def header(contents: Contents) -> str:
    return _TEMPLATES.get_template("model.h.jinja").render(contents=contents, weights=WEIGHTS)


def example(contents: Contents) -> str:
    function = contents.functions[0]
    inputs = [port for port in function.inputs if port]
    return _TEMPLATES.get_template("example.c.jinja").render(
        function=function,
        inputs=inputs,
        tensors=[(port, _count(port, function)) for port in (*inputs, *function.outputs)],
        code=CODE,
        weights=WEIGHTS,
    )


def _count(port: Port, function: Function) -> int:
    sizes = dict(zip(function.sizes, function.tuned_sizes, strict=True))
    return int(math.prod(size_of(size, sizes) for size in port.shape))
