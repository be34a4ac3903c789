import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from graphlathe.backends.protocol import backend_of
from graphlathe.bundles.flatten import flatten
from graphlathe.catalog.runtimes import RUNTIMES


@pytest.mark.parametrize("name", ["native", "onnxruntime", "openvino"])
def test_short_calls_finish_while_a_long_one_runs(name, tmp_path):
    layer = nn.Linear(256, 256)
    net, backend = nn.Sequential(*[layer, nn.Tanh()] * 8), backend_of(RUNTIMES[name])
    sizes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(net, (torch.randn(8, 256),), dynamic_shapes=sizes)
    backend.convert(flatten(program).program, tmp_path, {})
    run, short = backend.start(tmp_path, {"threads": 1}), torch.randn(2, 256)
    most, done = 0, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        long = torch.zeros(30_000, 256)
        for _ in range(2):  # The first overlap may have to start a second instance.
            done.clear()
            pool.submit(run, [long]).add_done_callback(lambda _: done.set())
            done.wait(0.02)
            count = 0
            while not done.is_set():
                (got,), count = run([short]), count + 1
            most = max(most, count)
    assert most > 5
    torch.testing.assert_close(got, net(short))
