"""How the tracer's conditions name a program's inputs."""

import re
from typing import Any

from torch.export import ExportedProgram

from graphlathe.torch_private import pytree


def argument_names(program: ExportedProgram) -> list[str]:
    """The names of the positional arguments, then of the keywords."""
    args, kwargs = _numbered_arguments(program)
    call = program.module_call_graph[0].signature
    names = (call and call.forward_arg_names) or [f"arg_{index}" for index in range(len(args))]
    return [*names[: len(args)], *kwargs]


def spellings(program: ExportedProgram) -> dict[str, int]:
    """Each way that a guard may name a leaf of the inputs, longest first, with its index."""
    args, kwargs = _numbered_arguments(program)
    named = dict(zip(argument_names(program), (*args, *kwargs.values()), strict=True))
    flat = list(range(program.call_spec.in_spec.num_leaves))
    found = {
        f"L{pytree.keystr(path)}": index
        for scope in ({"args": args, "kwargs": kwargs, "flat_args": flat}, named)
        for path, index in pytree.tree_leaves_with_path(scope)
    }
    # `*rest` is exported as the arguments `rest_0`, `rest_1`..., and guarded as `rest[0]`...
    for source, index in list(found.items()):
        found.setdefault(re.sub(r"^(L\['\w+)_(\d+)'\]", r"\1'][\2]", source), index)
    return {source: found[source] for source in sorted(found, key=len, reverse=True)}


def _numbered_arguments(program: ExportedProgram) -> Any:
    spec = program.call_spec.in_spec
    return spec.unflatten(range(spec.num_leaves))
