"""Checks that a result does what the upload does."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.export import ExportedProgram

from graphlathe.checking.compare import (
    BOUNDS,
    Observation,
    OutOfBounds,
    compare_form,
    is_float,
    is_real,
    relative_error,
)
from graphlathe.checking.observing import Changes, Observer
from graphlathe.checking.running import Screen, Stepper, own_copy
from graphlathe.errors import VerificationFailed
from graphlathe.ir.calls import flatten_call
from graphlathe.ir.nodes import all_nodes, is_random, tensors_in
from graphlathe.ir.sites import is_quantized, is_site, samples_at_coordinates
from graphlathe.report import Verification
from graphlathe.support.aliases import Call
from graphlathe.support.float32 import float32_math
from graphlathe.support.torch_private import pytree
from graphlathe.support.wording import root_cause

log = logging.getLogger("graphlathe")
Factory = Callable[[], Callable[..., Any]]

BUDGETS = {"tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}
# How many times the upload's own error is allowed. An awkward case stands alone, so it gets more.
_OWN_ERROR_FACTOR, _AWKWARD_FACTOR = 4, 32
# Past this, agreement would prove nothing.
_WIDEST_BOUND = 0.25
# For quantizers that are a step off: how many runs, how many times their error, and at most.
_DITHERED_RUNS, _STEPS_FACTOR, _WIDEST_STEPS = 2, 2.5, 0.5
# A precision's rounding, in float32 roundings.
_ROUNDINGS = {"tf32": 2**13, "fp16": 2**13, "bf16": 2**16}


@dataclass(eq=False)
class Case:
    call: Call
    expected: Observation
    seed: int
    awkward: bool
    # The state that the earlier cases left does not allow it, as with a full cache.
    starts_anew: bool


class Checker(Observer):
    def __init__(
        self, upload: ExportedProgram, functional: ExportedProgram, tolerance: float | None
    ):
        """`tolerance` replaces the default bounds."""
        super().__init__(upload, functional)
        self.cases: list[Case] = []
        self.tolerance = tolerance
        self._reference: Callable[..., Any] | None = None
        self._nodes = all_nodes(functional.graph_module)
        self._on_gpu = any(tensor.is_cuda for node in self._nodes for tensor in tensors_in(node))
        self._quantized = is_quantized(functional.graph_module)
        self._errors: dict[tuple[Case, str], dict[str, float]] = {}

    def add(self, call: Call, awkward: bool = False) -> None:
        """Check results on `call` too. Raises what the upload raises, if it refuses the call."""
        seed, reference = len(self.cases), self._reference
        if self._on_gpu:
            self.step(Screen(self.functional), call, seed)
            reference = None if self.state else reference  # Only the first state was screened.
        anew, self._reference = reference is None, None  # A failure may leave its trace.
        reference = reference or self.upload_module()
        try:
            with float32_math(False, False):
                expected = self.observe(reference, call, seed)
        except Exception:
            if anew or not self.state:
                raise
            return self.add(call, awkward)
        self._reference = reference
        return self.cases.append(Case(call, expected, seed, awkward, anew))

    def outputs(self) -> list[Any]:
        """What the upload returned, flattened, for the first call that shows all its strides."""
        returned = [
            [got for name, got in case.expected.values.items() if name.startswith("output")]
            for case in self.cases
        ]
        return min(returned, key=lambda own: sum(0 in getattr(x, "shape", ()) for x in own))

    def proves_something(self) -> bool:
        """Whether each float output is more than NaN for some input."""
        outcomes = [case.expected.values for case in self.cases]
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
        changes: Changes = (),
        program: ExportedProgram | None = None,
        precision: str = "original",
    ) -> Verification:
        """Compare a callable, which `factory` gives in its initial state, with the upload.

        With `program`, a graph of ours behind the callable, operators that magnify rounding are
        checked on the upload's intermediates. Raises `VerificationFailed`.
        """
        errors, method = [(0.0, 0.0)], "outputs"
        # PyTorch runs it under its user's settings, where a GPU convolves in TF32.
        compare = partial(
            self._compare, precision=precision, in_tf32=self._on_gpu and bool(program)
        )
        for case in self.cases:
            if case.starts_anew:
                run = factory()
            try:
                actual = self.observe(run, case.call, case.seed, changes)
            except Exception as error:
                raise VerificationFailed(f"the result fails to run: {root_cause(error)}") from error
            compare_form(case.expected, actual, {change.tensor for change in changes})
            try:
                # Our own graph can be held to more: to the usual bounds between its quantizers.
                steps = self._quantized and program is None
                found = compare(case, case.expected.values, actual.values, steps=steps)
            except OutOfBounds:
                if program is None or not any(map(is_site, self._nodes)):
                    raise
                found, method = compare(case, *self._regions(case, program, changes)), "regions"
            errors += [] if case.awkward else found
        largest, bound = max(errors)
        return Verification.model_validate(
            {
                "cases": len(self.cases),
                "sizes": list(dict.fromkeys(sizes_in(case.call) for case in self.cases)),
                "max_error": largest,
                "bound": bound,
                "method": method,
            }
        )

    def unchecked_with(self, number: float) -> list[int]:
        """The flat float inputs that held this NaN or infinity in no case."""
        holds = torch.isnan if math.isnan(number) else partial(torch.eq, other=number)
        seen = zip(*(flatten_call(self.upload, case.call)[0] for case in self.cases), strict=True)
        return [
            index
            for index, values in enumerate(seen)
            if all(is_real(x) and x.numel() and not holds(x).any() for x in values)
        ]

    def agrees_on(
        self, number: float, index: int, factory: Factory, changes: Changes, precision: str
    ) -> bool:
        """Whether a NaN or infinity in one flat input gives what it gives in the upload."""
        # Where it could become an index, trying it might crash the runtime.
        if any(is_site(node) or samples_at_coordinates(node) for node in self._nodes):
            return False
        call = own_copy(self.cases[0].call)
        leaf = flatten_call(self.upload, call)[0][index]
        leaf[tuple(size // 2 for size in leaf.shape)] = number
        try:
            sides = (
                self.observe(self.upload_module(), call, 0),
                self.observe(factory(), call, 0, changes),
            )
            self._compare(self.cases[0], sides[0].values, sides[1].values, precision)
        except (RuntimeError, ValueError, VerificationFailed):
            return False
        return True

    def _compare(
        self,
        case: Case,
        expected: dict[str, Any],
        actual: dict[str, Any],
        precision: str,
        in_tf32: bool = False,
        steps: bool = False,
    ) -> list[tuple[float, float]]:
        """With `steps`, each quantizer may be one step off."""
        found = []
        stated = BUDGETS.get(precision) if self.tolerance is None else self.tolerance
        for name in filter(expected.__contains__, actual):
            bound, failure = _default_bound(expected[name], stated), None
            try:
                error = relative_error(name, expected[name], actual[name])
            except OutOfBounds as mismatch:
                error, failure = math.inf, mismatch
            if error > bound and steps and is_float(expected[name]):
                bound = max(
                    bound, min(_STEPS_FACTOR * self._one_step_off(case)[name], _WIDEST_STEPS)
                )
            if error > bound and case.awkward:
                rounding = "tf32" if in_tf32 and precision == "original" else precision
                bound = max(bound, _AWKWARD_FACTOR * self._sensitivity(case, rounding)[name])
                if bound > _WIDEST_BOUND:
                    continue
            elif error > bound and stated is None and not failure:
                own = max(
                    self._own_error(c, in_tf32).get(name, 0) for c in self.cases if not c.awkward
                )
                bound = max(bound, min(_OWN_ERROR_FACTOR * own, _WIDEST_BOUND))
            if error > bound:
                reason = (
                    failure
                    or f"{name} differs by {error:.2g} of its magnitude; {bound:.2g} is allowed"
                )
                raise OutOfBounds(f"{reason}{' (on an awkward input)' * case.awkward}")
            found.append((error, bound))
        return found

    def _regions(
        self, case: Case, program: ExportedProgram, changes: Changes
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each site reads the upload's own inputs, once ours have been compared with them."""
        watching = Stepper(self.functional, watch=True)
        with float32_math(False, False):
            expected = self.step(watching, case.call, case.seed)
        try:
            forced = Stepper(program, watching.seen, watch=True)
            return expected, self.step(forced, case.call, case.seed, changes)
        except (RuntimeError, KeyError) as error:
            raise VerificationFailed(f"the result fails to run: {root_cause(error)}") from error

    def _own_error(self, case: Case, in_tf32: bool = False) -> dict[str, float]:
        """The upload's error against its float64 run, for each value."""
        # Wider random draws are other draws.
        if (key := (case, f"float64 {in_tf32}")) not in self._errors and not any(
            map(is_random, self._nodes)
        ):
            watching = Stepper(self.functional, watch=True)
            exact = Stepper(self.functional, watching.seen, self._float_types, watch=True)
            with float32_math(False, in_tf32):
                errors = self._differences(case, watching, exact) or {}
            self._errors[key] = {n: e for n, e in errors.items() if case.awkward or e < math.inf}
        return self._errors.get(key, {})

    def _sensitivity(self, case: Case, precision: str) -> dict[str, float]:
        """How far rounding moves each value. A run that is exact by luck would hide that."""
        if (case, precision) not in self._errors:
            shaken = Stepper(self.functional, watch=True, shake=_ROUNDINGS.get(precision, 1))
            moved = self._differences(case, Stepper(self.functional, watch=True), shaken)
            own, worst = (
                self._own_error(case),
                defaultdict[str, float](lambda: 0 if moved else math.inf),
            )
            worst.update(
                {name: max(error, own.get(name, 0)) for name, error in (moved or {}).items()}
            )
            self._errors[case, precision] = worst
        return self._errors[case, precision]

    def _one_step_off(self, case: Case) -> dict[str, float]:
        """How far each value moves if roundings go the other way, as some will on any runtime."""
        if (case, "steps") not in self._errors:
            worst, stepper = defaultdict[str, float](float), Stepper(self.functional, dither=True)
            for _ in range(_DITHERED_RUNS):
                moved = self.step(stepper, case.call, case.seed)
                for name in moved.keys() & case.expected.values.keys():
                    worst[name] = max(
                        worst[name], _distance(case.expected.values[name], moved[name])
                    )
            self._errors[case, "steps"] = worst
        return self._errors[case, "steps"]

    def _differences(self, case: Case, first: Stepper, second: Stepper) -> dict[str, float] | None:
        try:
            ones, others = (self.step(stepper, case.call, case.seed) for stepper in (first, second))
        except (RuntimeError, IndexError, KeyError) as error:
            log.info("the upload does not run with other rounding: %s", root_cause(error))
            return None
        return {name: _distance(got, others.get(name)) for name, got in ones.items()}

    @cached_property
    def _float_types(self) -> list[torch.dtype]:
        given = [node for node in self._nodes if node.op == "placeholder"]
        types = {tensor.dtype for node in given for tensor in tensors_in(node)}
        return [kind for kind in BOUNDS if kind in types or kind == torch.float32]


def _distance(one: Any, other: Any) -> float:
    try:
        return relative_error("", one, other.to(one.dtype) if is_float(other) else other)
    except OutOfBounds:
        return math.inf


def _default_bound(expected: Any, stated: float | None) -> float:
    if not is_float(expected):
        return 0
    return BOUNDS.get(expected.real.dtype, BOUNDS[torch.bfloat16]) if stated is None else stated


def sizes_in(call: Call) -> str:
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)
