import json

import torch

import graphlathe
from graphlathe.archive.reader import read
from graphlathe.partition.names import name_of
from graphlathe.profile import Profile
from graphlathe.support.torch_private import OpOverload
from tests.archive.files import Function


def split(model, *args, dynamic=None, **options):
    """`model` is a module or a function. The engine checks each result against it."""
    if not isinstance(model, torch.nn.Module):
        model, dynamic = Function(model), dynamic and (dynamic,)
    program = torch.export.export(model.eval(), args, dynamic_shapes=dynamic)
    result = graphlathe.optimize(program, format="split", tuning_seconds=0, **options)
    assert not [step.name for step in result.report.passes if step.rolled_back]
    return result


def steps(result):
    return json.loads((result.path / "manifest.json").read_text())["details"]["steps"]


def programs(result, side):
    own = (step for step in steps(result) if step["side"] == side)
    return [read(result.path / step["program"]).program for step in own]


def operators(result, side):
    """What each partition's file really calls."""
    return [
        [
            name_of(node.target)
            for node in program.graph.nodes
            if isinstance(node.target, OpOverload)
        ]
        for program in programs(result, side)
    ]


def sides(result):
    return "".join(partition.side[0] for partition in result.report.split.partitions)


def reasons(result):
    return {fallback.operator: fallback.reason for fallback in result.report.split.fallbacks}


def profile(**fields):
    return Profile(name="test", **fields)


X = torch.linspace(-2, 2, 120).sin().reshape(2, 3, 4, 5) * 3
