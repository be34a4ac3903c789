"""A file for a phone, in int8, from a sandboxed worker."""

import torch

import graphlathe
from graphlathe.catalog.runtimes import LITERT
from tests.quantizing.test_jobs import ALWAYS, calls, error_of, residual
from tests.service.processes import Server
from tests.support import require_program


def test_a_quantized_tflite_comes_back_as_one_file(tmp_path):
    require_program(str(LITERT.python))
    net, typical = residual(), calls()
    torch.export.save(torch.export.export(net, typical[0][0]), model := tmp_path / "model.pt2")
    torch.save(typical, calibration := tmp_path / "typical.pt")
    with Server(tmp_path) as server, graphlathe.Client(server.url, server.key) as client:
        options = {"format": "tflite", "calibration": calibration, **ALWAYS}
        done = client.optimize(model, tmp_path / "model.tflite", **options)
        page = server.http.get(f"/v1/jobs/{done.job.id}/result")
    assert "model.optimized.tflite" in page.headers["content-disposition"]
    assert (done.job.target, done.path.read_bytes()[4:8]) == ("edge", b"TFL3")
    assert done.job.metrics.transposes_after == done.report.converted.after.traffic.count
    assert all(layer.quantized for layer in done.report.quantization.layers)
    assert 1e-4 < error_of(graphlathe.load(done.path), net) < 0.03
