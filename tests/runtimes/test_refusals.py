import math

import pytest
import torch
from torch.nn import functional

import graphlathe
from graphlathe.bundles.admission import InvalidInputs
from graphlathe.bundles.refusals import index_range
from graphlathe.checking.inputs import user_inputs


class Lookup(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.table = torch.nn.Parameter(torch.randn(50, 8))

    def forward(self, ids):
        return self.function(self.table, ids)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda table, ids: functional.embedding(ids.view(2, 2).int(), table), (0, 49)),
        (lambda table, ids: table.index_select(1, ids), (0, 7)),
        (lambda table, ids: table.gather(0, ids[None].expand(3, 4)), (0, 49)),
        (lambda table, ids: table[:, ids], (-8, 7)),
        (lambda table, ids: (table[:, ids], functional.embedding(ids, table)), (0, 7)),
        (lambda table, ids: functional.embedding(ids[1:], table), None),
        (lambda table, ids: functional.embedding(ids.clamp(0, 49), table), None),
        (lambda table, ids: functional.embedding(ids.bool().long(), table), None),
        (lambda table, ids: table[:4][ids.bool()], None),
        (lambda table, ids: ids.index_select(0, table[0].argmax()[None] % 4), None),
    ],
)
def test_only_what_pytorch_would_refuse_is_out_of_range(function, expected):
    program = torch.export.export(Lookup(function), (torch.arange(4),)).run_decompositions({})
    (ids,) = user_inputs(program)
    assert index_range(ids) == expected


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = torch.nn.Embedding(50, 16), torch.nn.Conv2d(16, 16, 3)

    def forward(self, ids, image):
        return self.layer(self.words(ids).mT[..., None] + image).relu()


@pytest.mark.parametrize(
    "options", [{"format": "onnx"}, {"format": "split", "accelerator": "onnxruntime"}]
)
def test_a_bundle_never_answers_where_the_upload_would_not(options):
    model, ids, image = Tagger().eval(), torch.tensor([[0, 49, 7, 7]]), torch.randn(1, 16, 4, 4)
    program = torch.export.export(model, (ids, image))
    result = graphlathe.optimize(program, tuning_seconds=0, **options)
    run = graphlathe.load(result.path)
    torch.testing.assert_close(run(ids, image), model(ids, image))
    for unknown in (ids + 1, ids - 1):
        with pytest.raises(InvalidInputs, match="must hold 0 to 49"):
            run(unknown, image)
    try:
        assert run(ids, image * math.nan).isnan().all()
    except InvalidInputs as refusal:
        assert "holds NaN" in str(refusal)
