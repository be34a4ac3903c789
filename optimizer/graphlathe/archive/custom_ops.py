"""Import the libraries that a program's operators need, and refuse operators nobody listed."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module

import torch

from graphlathe.archive import operators, serde
from graphlathe.errors import InvalidOptions, Unsupported
from graphlathe.support.torch_private import OpOverload

_LIBRARIES = {
    "torchvision": "torchvision",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
}


def require(targets: Iterable[str], custom_ops: Iterable[str]) -> None:
    """`custom_ops` holds modules to import, and `namespace::name` for operators already there."""
    listed = import_modules(custom_ops)
    names = {name: target for target in targets if (name := operators.dispatcher_name(target))}
    for namespace in {name.partition("::")[0] for name in names} & _LIBRARIES.keys():
        try:
            import_module(_LIBRARIES[namespace])
        except ImportError as error:
            raise Unsupported(
                f"The program calls {namespace} operators: install {namespace} ({error})."
            ) from error
    registered = serde.registered_operators()
    for name, target in names.items():
        namespace, packet = name.partition("::")[0], name.partition(".")[0]
        if namespace not in operators.BUILT_IN and not listed & {namespace, packet}:
            raise operators.unlisted(packet)
        if name not in registered:
            raise Unsupported(
                f"The program calls {target.removeprefix('torch.ops.')}, which is not an operator "
                f"of torch {torch.__version__} or of a module listed in `custom_ops`."
            )


def import_modules(custom_ops: Iterable[str]) -> set[str]:
    """Returns the operators and namespaces that the entries stand for."""
    return set().union(*({entry} if "::" in entry else _provided_by(entry) for entry in custom_ops))


def used_by(program: torch.export.ExportedProgram) -> list[str]:
    """`custom_ops` entries that let a trusted program's own operators be read back."""
    found = {
        target.name().partition(".")[0]
        for module in program.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        for target in (node.target, *node.args)
        if isinstance(target, OpOverload) and target.namespace not in operators.BUILT_IN
    }
    return sorted(found)


@cache
def _provided_by(module: str) -> set[str]:
    """The operators and namespaces of a module, even if something else imported it first."""
    before = serde.registered_operators()
    try:
        import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise InvalidOptions(f"custom_ops: cannot import {module!r}: {error}") from error
    provided = {name.partition(".")[0] for name in serde.registered_operators() - before}
    provided.add(module.partition(".")[0])  # compiled extensions use their package's name
    for name, loaded in list(sys.modules.items()):
        if name == module or name.startswith(f"{module}."):
            for value in list(getattr(loaded, "__dict__", {}).values()):
                if type(value) is torch.library.Library:
                    provided.add(value.ns)
                elif type(value) is torch.library.CustomOpDef:
                    provided.add(value._qualname)
    return provided
