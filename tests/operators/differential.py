"""Runs operator cases on a back end, many in one program, and compares them with PyTorch."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from graphlathe.backends.trust import Trust, dtypes_of, key_of
from graphlathe.bundles.flatten import flatten
from graphlathe.ir.nodes import is_pointwise, short_name, tensors_in
from graphlathe.support.float32 import float32_math
from graphlathe.support.torch_private import OpOverload
from tests.operators.cases import CASES, Weight
from tests.operators.values import DTYPES, judge, kinds, operands

RANK = list(Trust).index


@dataclass(eq=False)
class Trial:
    number: int
    dtype: torch.dtype
    bits: int = 64

    @property
    def case(self):
        return CASES[self.number]

    def inputs(self, kind, draw=0):
        made = operands(self.case, self.dtype, kind, self.bits, self.number + 1000 * draw)
        return [
            x for x, of in zip(made, self.case.operands, strict=True) if not isinstance(of, Weight)
        ]

    @cached_property
    def weights(self):
        return operands(self.case, self.dtype, "ordinary", seed=self.number)

    def __call__(self, *inputs):
        given = iter(inputs)
        pairs = zip(self.weights, self.case.operands, strict=True)
        result = self.case.function(
            *(x if isinstance(of, Weight) else next(given) for x, of in pairs)
        )
        # A view that is returned would be left to the bundle.
        return [x.clone(memory_format=torch.contiguous_format) for x in tree_leaves(result)]

    @cached_property
    def node(self):
        """The operator that it tries, or None if PyTorch does not take it in this dtype."""
        try:
            self(*self.harmless(self.inputs("ordinary"), divides=True))
            nodes = program_of([self]).program.graph.nodes
        except (RuntimeError, AssertionError, TypeError, ValueError, OverflowError):
            return None
        calls = [n for n in nodes if isinstance(n.target, OpOverload) and tensors_in(n)]
        own = [node for node in calls if short_name(node) != "clone"] or calls
        return own[-1] if own else None

    @property
    def entries(self):
        return [(key_of(self.node), name) for name in dtypes_of(self.node)]

    def harmless(self, inputs, divides=None):
        """Without what PyTorch refuses or leaves undefined."""
        name = "" if divides else short_name(self.node)
        divides = divides or name in ("div", "floor_divide", "remainder", "fmod")
        if len(inputs) == 2 and not self.dtype.is_floating_point and inputs[1].dtype == self.dtype:
            if divides:
                return [inputs[0], inputs[1].masked_fill(inputs[1] == 0, 1)]
            if name == "pow":
                return [inputs[0], (inputs[1] % 4).to(self.dtype)]
        if name in ("remainder", "fmod") and len(inputs) == 2 and self.dtype.is_floating_point:
            huge = (inputs[0].double() / inputs[1]).abs() > 1e30
            return [inputs[0].where(~huge | (inputs[1] == 0), 0), inputs[1]]
        if name in ("remainder", "fmod") and self.dtype.is_floating_point:
            return [inputs[0].where(inputs[0].double().abs() < 1e30, 0)]
        if name == "_to_copy" and self.dtype.is_floating_point:
            to = tensors_in(self.node)[0].dtype
            if not to.is_floating_point and to != torch.bool:
                ends, x = torch.iinfo(to), inputs[0]
                return [x.where((x.double() > ends.min) & (x.double() < ends.max), 0)]
        return inputs


def all_trials(only=()):
    numbers = range(len(CASES))
    if only:
        firsts = (next(t for d in DTYPES if (t := Trial(n, d)).node) for n in numbers)
        numbers = [trial.number for trial in firsts if short_name(trial.node) in only]
    return [Trial(number, dtype) for dtype in DTYPES for number in numbers]


class Together(torch.nn.Module):
    def __init__(self, trials):
        super().__init__()
        self.trials = [(trial, len(trial.inputs("ordinary"))) for trial in trials]

    def forward(self, *inputs):
        given = iter(inputs)
        return [x for trial, count in self.trials for x in trial(*islice(given, count))]


def program_of(trials):
    for trial in trials:
        assert trial.weights
    inputs = tuple(x for trial in trials for x in trial.inputs("ordinary"))
    return flatten(torch.export.export(Together(trials), inputs).run_decompositions({}))


def built(backend, flat):
    with tempfile.TemporaryDirectory() as folder:
        backend.convert(flat.program, Path(folder), {**backend.first_settings(0)})
        return backend.start(Path(folder), {})


def compare(trials, run):
    """For each trial, the trust that `run`, a callable like `Together`, earns, and why no more."""
    found = [(Trust.AGREES, "")] * len(trials)
    names = dict.fromkeys(name for trial in trials for name in kinds(trial.dtype))
    # Whether a maximum drops a NaN depends on where that lies.
    for kind, draw in [(n, draw) for n in names for draw in range(8 if n == "infinite" else 1)]:
        own = [kind if kind in kinds(trial.dtype) else "ordinary" for trial in trials]
        inputs = [t.harmless(t.inputs(name, draw)) for t, name in zip(trials, own, strict=True)]
        torch.manual_seed(0)
        results = iter(run(*(x.clone() for given in inputs for x in given)))
        torch.manual_seed(0)
        with float32_math(False, False):
            expected = [trial(*given) for trial, given in zip(trials, inputs, strict=True)]
        for at, (trial, given, wanted) in enumerate(zip(trials, inputs, expected, strict=True)):
            nearby = [] if trial.case.exact else _nearby(trial, given)
            for index, (want, got) in enumerate(zip(wanted, results, strict=False)):
                level = judge(want, got, [x[index] for x in nearby], is_pointwise(trial.node))
                failure = kinds(trial.dtype)[own[at]]
                if own[at] in ("edges", "extreme") and _casts_to_integers(trial, want):
                    failure = Trust.SMALL
                level = failure if level is None else min(level, failure, key=RANK)
                if RANK(level) > RANK(found[at][0]):
                    found[at] = level, _describe(level, own[at], want, got)
    return found


def _casts_to_integers(trial, result):
    return short_name(trial.node) == "_to_copy" and result.dtype in (torch.int64, torch.int32)


def _nearby(trial, given):
    random, results = torch.Generator().manual_seed(0), []

    def moved(x):
        steps = torch.tensor([-2, -1, 1, 2])[torch.randint(4, x.shape, generator=random)]
        return x * (1 + torch.finfo(x.dtype).eps * steps).to(x.dtype)

    for _ in range(4):
        results.append(trial(*(moved(x) if x.is_floating_point() else x for x in given)))
    return results


def _describe(level, kind, want, got):
    if level is Trust.ROUGH:
        return "is exact only to a millionth"
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"gives {list(got.shape)} {got.dtype}, not {list(want.shape)} {want.dtype}"
    words = {
        "ties": "ties and zeros",
        "edges": "tiny and huge values",
        "infinite": "NaN and infinities",
    }
    return f"differs on {words.get(kind, f'{kind} values')}"
