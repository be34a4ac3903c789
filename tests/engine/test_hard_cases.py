import pytest
import torch
from torch.utils import _pytree as pytree

import graphlathe
from graphlathe.catalog.rules import RULES
from tests.hard_cases import CASES

EVERYTHING = [rule for rules in RULES.values() for rule in rules]
SETTINGS = {
    "default": {},
    "forced": {"enable": EVERYTHING, "tuning_seconds": 0},
    "edge": {"target": "edge"},
}


def sharing(tensors):
    memory = [x.untyped_storage().data_ptr() for x in tensors if isinstance(x, torch.Tensor)]
    return [memory.index(address) for address in memory]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_holds_with_no_pass_rolled_back(name, settings):
    module, args, kwargs, dynamic = CASES[name]()
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    if settings == "forced":
        program = program.run_decompositions()
    result = graphlathe.optimize(program, **SETTINGS[settings])
    assert not [step for step in result.report.passes if step.rolled_back]
    assert not [note for note in result.report.notes if "check" in note]

    sides = [CASES[name]()[0], torch.export.load(result.path).module()]
    for sign in (1, -1):
        seen = []
        for side in sides:
            call = pytree.tree_map_only(
                torch.Tensor,
                lambda x, s=sign: x * s if x.is_floating_point() else x,
                (args, kwargs),
            )
            with torch.no_grad():
                seen.append((side(*call[0], **call[1]), call))
        expected, actual = (pytree.tree_flatten(outcome) for outcome in seen)
        assert actual[1] == expected[1]
        assert sharing(actual[0]) == sharing(expected[0])
        for got, wanted in zip(actual[0], expected[0], strict=True):
            if isinstance(wanted, torch.Tensor):
                torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
                assert got.is_contiguous() == wanted.is_contiguous()
            else:
                assert got == wanted
