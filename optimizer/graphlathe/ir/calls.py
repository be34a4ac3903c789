"""The arguments of a program: their names, their flat order, and the guards on them."""

import re
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from graphlathe import interface
from graphlathe.report import InterfaceChange
from graphlathe.support.aliases import Call
from graphlathe.support.strides import inverse
from graphlathe.support.torch_private import guards, pytree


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


def input_names(program: ExportedProgram) -> list[str]:
    specs = program.graph_signature.input_specs
    return [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]


def flatten_call(program: ExportedProgram, call: Call) -> tuple[list[Any], Any]:
    """The call's leaves in the order of the program's inputs, and its structure."""
    args, kwargs = call
    known = [name for name in program.call_spec.in_spec.child(1).context if name in kwargs]
    return pytree.tree_flatten((tuple(args), {**dict.fromkeys(known), **kwargs}))


def convert_inputs(
    program: ExportedProgram, changes: Sequence[InterfaceChange], call: Call
) -> Call:
    """A call of the upload `program`, as a call of its result."""
    leaves, structure = flatten_call(program, call)
    names = input_names(program)
    for change in changes:
        if change.tensor in names:
            index = names.index(change.tensor)
            leaves[index] = interface.apply(change, leaves[index])
    converted: Call = pytree.tree_unflatten(leaves, structure)
    return converted


def restore_outputs(changes: Sequence[InterfaceChange], leaves: Sequence[Any]) -> list[Any]:
    """A result's flat outputs, as the upload gives them."""
    orders = {change.tensor: change.permutation for change in changes}
    return [
        leaf.permute(inverse(order)) if (order := orders.get(f"output{index}")) else leaf
        for index, leaf in enumerate(leaves)
    ]


def convert_guards(program: ExportedProgram, changes: Sequence[InterfaceChange]) -> list[str]:
    """The program's guards, with the axes of permuted inputs renumbered."""
    code, names = guards(program), input_names(program)
    for change in changes:
        if not code or not change.permutation or change.tensor not in names:
            continue
        index = names.index(change.tensor)
        sources = [source for source, at in spellings(program).items() if at == index]
        pattern = re.compile(rf"((?:{'|'.join(map(re.escape, sources))})\.size\(\))\[(\d+)\]")
        new_axis = inverse(change.permutation)

        def renumber(found: re.Match[str], new_axis: Sequence[int] = new_axis) -> str:
            return f"{found[1]}[{new_axis[int(found[2])]}]"

        code = [pattern.sub(renumber, guard) for guard in code]
    return code
