"""Reports with known figures, and jobs that hold them."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import insert

from graphlathe.report import Report
from graphlathe.support.files import sha256_of
from graphlathe_app.store import blobs, transitions
from graphlathe_app.store.database import new_id
from graphlathe_app.store.tables import job_tags, jobs

MARKUP = """<img src=x onerror=alert(1)></script>"'[bold]{{7*7}}"""
SPLIT = {
    "accelerator": "example-npu",
    "nodes": {"covered": 59, "total": 60},
    "flops": {"covered": 99999, "total": 100000},
    "partitions": [
        {"name": "npu0", "side": "accelerator", "nodes": 59, "flops": 99999, "weight_bytes": 4000},
        {"name": "cpu0", "side": "fallback", "nodes": 1, "flops": 1, "weight_bytes": 0},
    ],
    "boundary_bytes": 512,
    "boundaries": [{"source": "npu0", "target": "cpu0", "tensors": 1, "bytes": 512}],
    "fallbacks": [
        {"node": "n9", "operator": "aten.sort", "module": "", "reason": "no kernel for it"}
        | {"flops": 1}
    ],
}


def graph(nodes, module="block"):
    """A chain of residual blocks of five operators, ten blocks to a stage."""
    return [
        {
            "name": f"n{index}",
            "operator": "aten.permute.default" if index % 50 == 12 else "aten.conv2d.default",
            "module": module and f"stage{index // 50}.{module}{index // 5 % 10}.op{index % 5}",
            "inputs": [
                f"n{i}" for i in {index - 1, index - 5 * (index % 5 == 4)} if 0 <= i < index
            ],
            "shape": "1x8x4x4",
            "layout": "channels-last",
            "transpose": index % 50 == 12,
        }
        for index in range(nodes)
    ]


def make_report(
    after_ms=5.0,
    transposes=2,
    hardware="CPU A",
    threads=2,
    module="block",
    sizes="1x8x4x4",
    **changes,
):
    """The upload takes 10 ms and has 8 transposes. Each transpose moves 1,000 bytes."""

    def figures(count, nodes):
        moved = {"count": count, "bytes": 1000 * count}
        counts = {"nodes": nodes, "flops": 2e9, "size_bytes": 4e6}
        return counts | {"transposes": moved, "layout_copies": moved}

    def latency(median):
        samples = [median * (1 + step / 100) for step in range(-10, 11)]
        return {"median_ms": median, "p90_ms": samples[18], "samples_ms": samples}

    speedup, event = 10 / after_ms, {"rule": "dead-code", "module": module}
    fields = {
        "target": "cpu",
        "format": "pt2",
        "options": {},
        "environment": {"hardware": hardware, "threads": threads, "torch": "2.14.1"}
        | {"exported_with": "2.14.1", "graphlathe": "0.1.0"},
        "before": figures(8, 100),
        "after": figures(transposes, 60),
        "timing": {"before": latency(10), "after": latency(after_ms), "speedup": speedup}
        | {"interval": [speedup * 0.98, speedup * 1.02]}
        | {"verdict": "faster" if speedup > 1 else "slower" if speedup < 1 else "no gain"},
        "verification": {"cases": 3, "sizes": [sizes, "2x8x4x4"], "max_error": 2e-6, "bound": 1e-4},
        "passes": [
            {"name": "simplify", "seconds": 0.5, "nodes_before": 100, "nodes_after": 60}
            | {"rewrites": [event] * 3, "refusals": [event | {"detail": "it has a reader"}]},
            {"name": "layout", "nodes_before": 60, "nodes_after": 50, "rewrites": [event]}
            | {"rolled_back": "the outputs changed"},
        ],
        "needs": ["torch 2.11 or later"],
        "transposes": [
            {"node": "n12", "bytes": 1000, "forced_by": "aten.sort", "module": module}
            | {"source": "model.py:7"}
        ]
        * transposes,
        "modules": [
            {"module": f"{module}.conv", "before_ms": 8, "after_ms": after_ms - 0.5},
            {"module": "head", "before_ms": 2, "after_ms": 0.5},
        ],
        "graphs": {"before": graph(100, module), "after": graph(60, module)},
    }
    return Report.model_validate(fields | changes)


def add_job(service, project_id, report=None, model="net", tags=(), at=None, **columns):
    """Queue a job and, given a report, finish it as a worker would. Returns its id."""
    shared = {"project_id": project_id, "created_at": at or datetime.now(UTC)}
    row = {"id": new_id(), "program_id": "gone", "model_name": model, "options": {}}
    row |= {"target": "cpu", "format": "pt2", "status": "queued", "stage": "queued", **columns}
    if report:
        asked = report.options
        row = {"precision": asked.precision} | row | {"options": asked.model_dump(mode="json")}
    outputs = {"cached_from": row.pop("cached_from", None)}
    with service.engine.begin() as connection:
        connection.execute(insert(jobs).values(row | shared))
        for tag in tags:
            connection.execute(insert(job_tags).values(job_id=row["id"], tag=tag, **shared))
    if report:
        job = transitions.claim(service.engine, row["id"], "worker", 60)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.json")
            path.write_text(report.model_dump_json())
            with blobs.stored(service, project_id, path, sha256_of(path)) as key:
                transitions.succeed(service.engine, job, report, report_blob=key, **outputs)
    return row["id"]
