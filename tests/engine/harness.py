"""Optimizes a small module and holds the result against the module itself."""

import copy
from collections import Counter

import torch
from torch import nn

import graphlathe
from tests.hard_cases import Parts, _randomize


class Net(Parts):
    """A module from a function of (parts, *inputs)."""

    def __init__(self, function, **parts):
        super().__init__(**parts)
        self.function = function
        _randomize(self)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs=4, outputs=4, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})


def image(channels=4, size=6, batch=2):
    return torch.randn(batch, channels, size, size)


def operators(program):
    graphs = [part.graph for part in program.graph_module.modules()]
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return Counter(node.target.__name__.partition(".")[0] for node in calls)


class Optimized:
    """Untimed unless asked, so that tests do not depend on the machine's speed."""

    def __init__(self, module, /, *args, dynamic=None, decompose=False, check=True, **options):
        # Any request turns off the fall back to the upload, which timing would decide.
        options = {"tuning_seconds": 0, "target": "cpu", "enable": ["dead-code"], **options}
        shapes = dynamic and (tuple(dynamic) if not isinstance(module, Net) else (tuple(dynamic),))
        self.module = module
        self.upload = torch.export.export(module, copy.deepcopy(args), dynamic_shapes=shapes)
        if decompose:
            self.upload = self.upload.run_decompositions()
        self.result = graphlathe.optimize(self.upload, **options)
        self.report = self.result.report
        self.program = torch.export.load(self.result.path)
        self.operators = operators(self.program)
        assert [step.name for step in self.report.passes if step.rolled_back] == []
        if check:
            self.holds(*args)

    def holds(self, *inputs):
        with torch.no_grad():
            expected = copy.deepcopy(self.module)(*copy.deepcopy(inputs))
            actual = torch.export.load(self.result.path).module()(*copy.deepcopy(inputs))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)

    def fired(self, rule):
        return [
            event for step in self.report.passes for event in step.rewrites if event.rule == rule
        ]

    def refusals(self, rule):
        events = (event for step in self.report.passes for event in step.refusals)
        return "; ".join(event.detail for event in events if event.rule == rule)


def network():
    layers = [
        conv(4, 16),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        conv(16, 16),
        nn.Flatten(),
        nn.Linear(576, 3),
    ]
    return nn.Sequential(*layers).eval()
