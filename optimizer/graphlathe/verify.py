"""Checks that a result does what the upload does."""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from graphlathe import interface
from graphlathe.errors import VerificationFailed
from graphlathe.functional import state_names
from graphlathe.interface import Call, flatten_call, input_names
from graphlathe.nodes import all_nodes, is_random, tensors_in
from graphlathe.report import InterfaceChange, Verification
from graphlathe.running import Stepper, fresh_module, own_copy
from graphlathe.sites import is_site
from graphlathe.torch_private import pytree

log = logging.getLogger("graphlathe")
Factory = Callable[[], Callable[..., Any]]

# The allowed error, as a share of an output's largest magnitude.
BOUNDS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
BUDGETS = {"tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}
_OWN_ERROR_FACTOR = 4
# Past this, agreement would prove nothing.
_WIDEST_BOUND = 0.25


class OutOfBounds(VerificationFailed):
    """Values differ by more than is allowed; everything else holds."""


@dataclass
class Outcome:
    """All that a caller can see of one call."""

    structure: Any
    # Outputs, then inputs and buffers as the call left them.
    values: dict[str, Any]
    strides: dict[str, list[int]]
    # For each tensor, the first of `values` whose memory it shares.
    aliases: dict[str, str]


class Checker:
    def __init__(self, upload: ExportedProgram, functional: ExportedProgram, bound: float | None):
        """`bound` replaces the default one."""
        self.calls: list[Call] = []
        self.bound = bound
        self.state = state_names(functional, among=upload)
        self._buffers = state_names(functional)
        self._functional = functional
        self._upload = upload
        self._reference = fresh_module(upload, self.state)
        self._expected: list[Outcome] = []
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
                _is_float(seen[name]) and seen[name].numel() and seen[name].isnan().all()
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
                raise VerificationFailed(f"the result fails to run: {_brief(error)}") from error
            _compare_form(expected, actual, {change.tensor for change in changes})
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

    def _observe(
        self, run: Callable[..., Any], call: Call, seed: int, changes: Sequence[InterfaceChange]
    ) -> Outcome:
        args, kwargs = given = interface.convert_inputs(self._upload, changes, own_copy(call))
        with _seeded(seed), torch.no_grad():
            leaves, structure = pytree.tree_flatten(run(*args, **kwargs))
        leaves = interface.restore_outputs(changes, leaves)
        values = {f"output{index}": leaf for index, leaf in enumerate(leaves)}
        strides = {name: _strides(leaf) for name, leaf in values.items()}
        changed = {change.tensor for change in changes}
        inputs = zip(
            input_names(self._functional), flatten_call(self._upload, given)[0], strict=True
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
        return Outcome(structure, values, strides, aliases)

    def _compare(
        self, expected: dict[str, Any], actual: dict[str, Any]
    ) -> list[tuple[float, float]]:
        found = []
        for name in filter(expected.__contains__, actual):
            error = _error(name, expected[name], actual[name])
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
        expected, forced = self._step(index, self._functional)
        try:
            actual, _ = self._step(index, program, forced, changes=changes)
        except (RuntimeError, KeyError) as error:
            raise VerificationFailed(f"the result fails to run: {_brief(error)}") from error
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
            own, forced = self._step(index, self._functional)
            exact, _ = self._step(index, self._functional, forced, self._float_types)
            floats = {name: got for name, got in own.items() if _is_float(got)}
            return {n: _error(n, got, exact[n].to(got.dtype)) for n, got in floats.items()}
        except (RuntimeError, VerificationFailed) as error:
            log.info("the upload does not run in float64: %s", _brief(error))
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
        call = interface.convert_inputs(self._upload, changes, own_copy(self.calls[index]))
        with _seeded(index):
            results = stepper.results(flatten_call(self._upload, call)[0])
        values, outputs = {}, []
        for spec, result in zip(
            self._functional.graph_signature.output_specs, results, strict=True
        ):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            else:
                kind = "input" if spec.kind == OutputKind.USER_INPUT_MUTATION else "buffer"
                values[f"{kind} {spec.target}"] = result
        restored = interface.restore_outputs(changes, outputs)
        values |= {f"output{place}": leaf for place, leaf in enumerate(restored)}
        values |= {f"the {name} of {site}": seen for (site, name), seen in stepper.seen.items()}
        return values, stepper.seen

    @cached_property
    def _float_types(self) -> list[torch.dtype]:
        given = [node for node in self._nodes if node.op == "placeholder"]
        types = {tensor.dtype for node in given for tensor in tensors_in(node)}
        return [kind for kind in BOUNDS if kind in types or kind == torch.float32]

    def _stated_bound(self, expected: Any) -> float:
        if not _is_float(expected):
            return 0
        default = BOUNDS.get(expected.real.dtype, BOUNDS[torch.bfloat16])
        return default if self.bound is None else self.bound


def _compare_form(expected: Outcome, actual: Outcome, changed: set[str]) -> None:
    if expected.structure != actual.structure:
        raise VerificationFailed("the result's outputs have another structure")
    for name, got in actual.values.items():
        wanted = expected.values[name]
        if isinstance(wanted, torch.Tensor) != isinstance(got, torch.Tensor):
            raise VerificationFailed(f"{name} is a {type(got).__name__}")
        if name in changed or not isinstance(got, torch.Tensor):
            continue
        if (wanted.dtype, wanted.device) != (got.dtype, got.device):
            raise VerificationFailed(f"{name} is {got.dtype} on {got.device}")
        # Where shapes depend on the data, a difference is one of values.
        if wanted.shape != got.shape:
            continue
        if expected.strides.get(name) != actual.strides.get(name):
            raise VerificationFailed(f"{name} has strides {got.stride()}, not {wanted.stride()}")
        if expected.aliases.get(name) != actual.aliases.get(name):
            raise VerificationFailed(f"{name} does not share memory as it does in the upload")


def _error(name: str, expected: Any, actual: Any) -> float:
    """The largest difference, as a share of the largest ordinary magnitude."""
    if not isinstance(expected, torch.Tensor):
        if expected != actual and expected == expected:
            raise OutOfBounds(f"{name} is {actual!r}, not {expected!r}")
        return 0
    if expected.shape != actual.shape:
        raise OutOfBounds(f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}")
    if torch.equal(expected, actual):
        return 0
    if not _is_float(expected):
        raise OutOfBounds(f"{name} differs in {int((expected != actual).sum())} places")
    if expected.is_complex():
        expected, actual = (torch.view_as_real(side.resolve_conj()) for side in (expected, actual))
    # Masks write huge values, which would make any other error look small.
    sentinel = min(1e9, torch.finfo(expected.dtype).max / 2)
    closeness = BOUNDS.get(expected.dtype, 0)
    if expected.itemsize < 4:
        expected, actual = expected.float(), actual.float()
    ordinary = expected.abs() < sentinel
    for usual in (-1e4, 1e4):
        ordinary &= expected != usual
    if not ordinary.all():
        special = expected[~ordinary], actual[~ordinary]
        expected, actual = expected[ordinary], actual[ordinary]
        if not torch.allclose(special[1], special[0], rtol=closeness, atol=0, equal_nan=True):
            raise OutOfBounds(f"{name} differs in its NaNs, infinities or masked places")
    if not actual.isfinite().all():
        raise OutOfBounds(f"{name} has NaNs or infinities that the upload has not")
    if not expected.numel():
        return 0
    return float((expected - actual).abs().max()) / (float(expected.abs().max()) or 1)


def _is_float(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and (given.is_floating_point() or given.is_complex())


def _strides(given: Any) -> list[int]:
    """Strides that move nowhere mean nothing."""
    if not isinstance(given, torch.Tensor) or not given.numel():
        return []
    return [stride for size, stride in zip(given.shape, given.stride(), strict=True) if size > 1]


def _sizes(call: Call) -> str:
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield
