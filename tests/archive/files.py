"""Archives for the tests: ordinary ones, and copies with one thing changed."""

import functools
import io
import json
import zipfile

import torch
from torch import nn
from torch.export import Dim

GRAPH = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"
SAMPLES = "data/sample_inputs/model.pt"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Everything(nn.Module):
    """Has each part of the format: weights, a constant, a subgraph, sizes, a guard, a string."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.offset = torch.arange(3.0)

    def forward(self, x, *, label):
        y = self.linear(x) + self.offset
        if x.shape[0] % 2 == 0:
            y = y.reshape(x.shape[0] // 2, 6)
        with torch.no_grad():
            y = y.relu()
        return {"y": y}


def entries_of(program):
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    with zipfile.ZipFile(buffer) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@functools.cache
def _ordinary():
    shapes = {"x": {0: Dim.AUTO}, "label": None}
    program = torch.export.export(
        Everything(), (torch.ones(8, 3),), {"label": "left"}, dynamic_shapes=shapes
    )
    return entries_of(program)


def ordinary():
    return dict(_ordinary())


def pack(entries, path, root="model/", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(root + name, data)
    return path


def edited(entry, place, value):
    """The ordinary archive, with the JSON at the slash-separated `place` set to `value`."""
    entries = ordinary()
    inner = document = json.loads(entries[entry])
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("/"))
    for key in parents:
        inner = inner[key]
    inner[last] = value
    return {**entries, entry: json.dumps(document).encode()}


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
