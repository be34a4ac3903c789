"""Checks that a result does what the upload does."""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from graphlathe.checking.compare import (
    BOUNDS,
    Observation,
    OutOfBounds,
    compare_form,
    is_float,
    is_real,
    moving_strides,
    relative_error,
)
from graphlathe.checking.running import Stepper, fresh_module, own_copy
from graphlathe.errors import VerificationFailed
from graphlathe.ir import calls
from graphlathe.ir.calls import flatten_call, input_names
from graphlathe.ir.functional import state_names
from graphlathe.ir.nodes import all_nodes, is_random, tensors_in
from graphlathe.ir.sites import is_site, samples_at_coordinates
from graphlathe.report import InterfaceChange, Verification
from graphlathe.support.aliases import Call
from graphlathe.support.torch_private import pytree
from graphlathe.support.wording import root_cause

log = logging.getLogger("graphlathe")
Factory = Callable[[], Callable[..., Any]]

BUDGETS = {"tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}
_OWN_ERROR_FACTOR = 4
# Past this, agreement would prove nothing.
_WIDEST_BOUND = 0.25


class Checker:
    def __init__(self, upload: ExportedProgram, functional: ExportedProgram, bound: float | None):
        """`bound` replaces the default one."""
        self.calls: list[Call] = []
        self.bound = bound
        self.state = state_names(functional, among=upload)
        self._buffers = state_names(functional)
        self.functional = functional
        self._upload = upload
        self._reference = fresh_module(upload, self.state)
        self._expected: list[Observation] = []
        self._nodes = all_nodes(functional.graph_module)

    def upload_module(self) -> Callable[..., Any]:
        """The upload, with its buffers as they were saved."""
        return fresh_module(self._upload, self.state) if self.state else self._reference

    def add(self, call: Call) -> None:
        """Check results on `call` too. Raises what the upload raises, if it refuses the call."""
        if self.state:
            self._observe(self.upload_module(), call, 0, ())  # a failure must leave no trace
        self._expected.append(self._observe(self._reference, call, len(self.calls), ()))
        self.calls.append(call)

    def outputs(self) -> list[Any]:
        """What the upload returned for the first call, flattened."""
        return [got for name, got in self._expected[0].values.items() if name.startswith("output")]

    def proves_something(self) -> bool:
        """Whether each float output is more than NaN for some input."""
        outcomes = [outcome.values for outcome in self._expected]
        return not any(
            all(
                is_float(seen[name]) and seen[name].numel() and seen[name].isnan().all()
                for seen in outcomes
            )
            for name in outcomes[0]
            if name.startswith("output")
        )

    def check(
        self,
        factory: Factory,
        changes: Sequence[InterfaceChange] = (),
        program: ExportedProgram | None = None,
    ) -> Verification:
        """Compare a callable, which `factory` gives in its initial state, with the upload.

        With `program`, a graph of ours behind the callable, operators that magnify rounding are
        checked on the upload's intermediates. Raises `VerificationFailed`.
        """
        run, errors, method = factory(), [(0.0, 0.0)], "outputs"
        for index, (call, expected) in enumerate(zip(self.calls, self._expected, strict=True)):
            try:
                actual = self._observe(run, call, index, changes)
            except Exception as error:
                raise VerificationFailed(f"the result fails to run: {root_cause(error)}") from error
            compare_form(expected, actual, {change.tensor for change in changes})
            try:
                errors += self._compare(expected.values, actual.values)
            except OutOfBounds:
                if program is None or not any(map(is_site, self._nodes)):
                    raise
                errors += self._compare_regions(index, program, changes)
                method = "regions"
        largest, bound = max(errors)
        return Verification.model_validate(
            {
                "cases": len(self.calls),
                "sizes": list(dict.fromkeys(map(_sizes, self.calls))),
                "max_error": largest,
                "bound": bound,
                "method": method,
            }
        )

    def mistreats_nan(self, factory: Factory, changes: Sequence[InterfaceChange]) -> list[int]:
        """The flat inputs in which a NaN gives other outputs than it does in the upload.

        Compiled kernels often turn NaN into a number. Inputs that were checked with one are fine.
        """
        seen = zip(*(flatten_call(self._upload, call)[0] for call in self.calls), strict=True)
        suspects = [
            index
            for index, values in enumerate(seen)
            if all(is_real(x) and x.numel() and x.max() < torch.inf for x in values)
        ]
        # Where a NaN could become an index, trying one might crash the runtime.
        if any(is_site(node) or samples_at_coordinates(node) for node in self._nodes):
            return suspects
        return [index for index in suspects if not self._agrees_on_nan(factory, changes, index)]

    def _agrees_on_nan(
        self, factory: Factory, changes: Sequence[InterfaceChange], index: int
    ) -> bool:
        call = own_copy(self.calls[0])
        leaf = flatten_call(self._upload, call)[0][index]
        leaf[tuple(size // 2 for size in leaf.shape)] = torch.nan
        try:
            expected = self._observe(self.upload_module(), call, 0, ())
            self._compare(expected.values, self._observe(factory(), call, 0, changes).values)
        except (RuntimeError, VerificationFailed):
            return False
        return True

    def _observe(
        self, run: Callable[..., Any], call: Call, seed: int, changes: Sequence[InterfaceChange]
    ) -> Observation:
        args, kwargs = given = calls.convert_inputs(self._upload, changes, own_copy(call))
        with _seeded(seed), torch.no_grad():
            leaves, structure = pytree.tree_flatten(run(*args, **kwargs))
        leaves = calls.restore_outputs(changes, leaves)
        values = {f"output{index}": leaf for index, leaf in enumerate(leaves)}
        strides = {name: moving_strides(leaf) for name, leaf in values.items()}
        changed = {change.tensor for change in changes}
        inputs = zip(
            input_names(self.functional), flatten_call(self._upload, given)[0], strict=True
        )
        values |= {f"input {name}": leaf for name, leaf in inputs if name not in changed}
        if isinstance(run, torch.fx.GraphModule):
            values |= {f"buffer {name}": operator.attrgetter(name)(run) for name in self._buffers}
        first: dict[int, str] = {}
        aliases = {
            name: first.setdefault(leaf.untyped_storage().data_ptr(), name)
            for name, leaf in values.items()
            if isinstance(leaf, torch.Tensor) and leaf.numel()
        }
        if self.state:
            values = pytree.tree_map_only(torch.Tensor, torch.clone, values)
        return Observation(structure, values, strides, aliases)

    def _compare(
        self, expected: dict[str, Any], actual: dict[str, Any]
    ) -> list[tuple[float, float]]:
        found = []
        for name in filter(expected.__contains__, actual):
            error = relative_error(name, expected[name], actual[name])
            bound = self._stated_bound(expected[name])
            if error > bound and self.bound is None:
                own = max(errors.get(name, 0) for errors in self._own_errors)
                bound = max(bound, min(_OWN_ERROR_FACTOR * own, _WIDEST_BOUND))
            if error > bound:
                raise OutOfBounds(
                    f"{name} differs by {error:.2g} of its magnitude; {bound:.2g} is allowed"
                )
            found.append((error, bound))
        return found

    def _compare_regions(
        self, index: int, program: ExportedProgram, changes: Sequence[InterfaceChange]
    ) -> list[tuple[float, float]]:
        """Each site reads the upload's own inputs, once ours have been compared with them."""
        expected, forced = self._step(index, self.functional)
        try:
            actual, _ = self._step(index, program, forced, changes=changes)
        except (RuntimeError, KeyError) as error:
            raise VerificationFailed(f"the result fails to run: {root_cause(error)}") from error
        return self._compare(expected, actual)

    @cached_property
    def _own_errors(self) -> list[dict[str, float]]:
        """The upload's error against float64, for each call and value."""
        # Wider random draws are other draws.
        if any(map(is_random, self._nodes)):
            return [{}]
        return [self._own_error(index) for index in range(len(self.calls))]

    def _own_error(self, index: int) -> dict[str, float]:
        try:
            own, forced = self._step(index, self.functional)
            exact, _ = self._step(index, self.functional, forced, self._float_types)
            floats = {name: got for name, got in own.items() if is_float(got)}
            return {n: relative_error(n, got, exact[n].to(got.dtype)) for n, got in floats.items()}
        except (RuntimeError, VerificationFailed) as error:
            log.info("the upload does not run in float64: %s", root_cause(error))
            return {}

    def _step(
        self,
        index: int,
        program: ExportedProgram,
        forced: dict[tuple[str, str], torch.Tensor] | None = None,
        widen: Sequence[torch.dtype] = (),
        changes: Sequence[InterfaceChange] = (),
    ) -> tuple[dict[str, Any], dict[tuple[str, str], torch.Tensor]]:
        stepper = Stepper(program, forced, widen, watch=True)
        call = calls.convert_inputs(self._upload, changes, own_copy(self.calls[index]))
        with _seeded(index):
            results = stepper.results(flatten_call(self._upload, call)[0])
        values, outputs = {}, []
        for spec, result in zip(self.functional.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            else:
                kind = "input" if spec.kind == OutputKind.USER_INPUT_MUTATION else "buffer"
                values[f"{kind} {spec.target}"] = result
        restored = calls.restore_outputs(changes, outputs)
        values |= {f"output{place}": leaf for place, leaf in enumerate(restored)}
        values |= {f"the {name} of {site}": seen for (site, name), seen in stepper.seen.items()}
        return values, stepper.seen

    @cached_property
    def _float_types(self) -> list[torch.dtype]:
        given = [node for node in self._nodes if node.op == "placeholder"]
        types = {tensor.dtype for node in given for tensor in tensors_in(node)}
        return [kind for kind in BOUNDS if kind in types or kind == torch.float32]

    def _stated_bound(self, expected: Any) -> float:
        if not is_float(expected):
            return 0
        default = BOUNDS.get(expected.real.dtype, BOUNDS[torch.bfloat16])
        return default if self.bound is None else self.bound


def _sizes(call: Call) -> str:
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield
