"""The engine's uses of torch's private API. (The archive reader keeps its own.)"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch._dispatch.python import enable_python_dispatcher
from torch._export.verifier import TrainingIRVerifier
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.node import _side_effectful_functions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensorMode",
    "FloorDiv",
    "HigherOrderOperator",
    "Max",
    "Min",
    "Mod",
    "OpOverload",
    "PythonMod",
    "PythonPrinter",
    "TorchDispatchMode",
    "pytree",
]


def schema(op: OpOverload) -> Any:
    return op._schema


def has_kernel(op: OpOverload, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), dispatch_key)


def has_own_kernel(op: OpOverload, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), dispatch_key)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own spelling of an operator in others."""
    if has_own_kernel(op, "CompositeImplicitAutograd"):
        return op.decompose
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def fake_mode_of(values: Sequence[Any]) -> FakeTensorMode:
    fakes = (value for value in pytree.tree_leaves(values) if isinstance(value, FakeTensor))
    return next((fake.fake_mode for fake in fakes), None) or FakeTensorMode()


@contextmanager
def inferring(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators for their shapes alone, without narrowing any dynamic size."""
    quiet = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, quiet, enable_python_dispatcher():
        yield


def expression(size: Any) -> Any:
    """A size as a Python number or a SymPy expression. Comparing those adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    found = size.node.expr
    return int(found) if isinstance(found, sympy.Integer) else found


def traced_size(size: Any) -> int:
    """What a size was when the program was exported."""
    return size if isinstance(size, int) else size.node.hint or 2


def typical_sizes(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Sizes and strides as they were traced, or with one large number for every symbol."""
    numbers: list[Any] = [*tensor.shape, *tensor.stride()]
    if any(isinstance(number, torch.SymInt) and not number.node.hint for number in numbers):
        formulas = [sympy.sympify(expression(number)) for number in numbers]
        numbers = [int(f.subs(dict.fromkeys(f.free_symbols, 5040))) for f in formulas]
    numbers = list(map(traced_size, numbers))
    return numbers[: tensor.dim()], numbers[tensor.dim() :]


def guards(program: ExportedProgram) -> list[str]:
    return list(program._guards_code)


def functionalize(program: ExportedProgram) -> ExportedProgram:
    # A draw that nothing reads still shifts the later ones, so retracing must not drop it.
    draws = {
        node.target
        for node in program.graph.nodes
        if not node.users and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    } - _side_effectful_functions
    _side_effectful_functions.update(draws)
    try:
        functional = program.run_decompositions({})
    finally:
        _side_effectful_functions.difference_update(draws)
    # Retracing forgets the guards of a loaded program.
    functional._guards_code = guards(program)
    return functional


def assemble(guard_code: Sequence[str], **parts: Any) -> ExportedProgram:
    """A program from the arguments of its constructor, without tracing anything."""
    program = ExportedProgram(graph=parts["root"].graph, verifiers=[TrainingIRVerifier], **parts)
    program._guards_code = list(guard_code)
    return program


def executed_copies(profile: torch.profiler.profile) -> Iterator[tuple[Any, Any]]:
    """The destination and source of each recorded copy, with `sizes`, `strides` and `dtype`."""
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    pending: list[Any] = list(profile.profiler.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        if event.name == "aten::copy_":
            yield event.extra_fields.inputs[0], event.extra_fields.inputs[1]
        else:
            pending += event.children
