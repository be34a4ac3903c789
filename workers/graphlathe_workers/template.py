"""The server that each job's process is forked from. It sees no secret and no program."""

import os
from contextlib import suppress
from importlib import import_module

from graphlathe.support.forks import serve
from graphlathe_workers import job
from graphlathe_workers.job_folder import Assignment

# What every job would import on its way. A name that a torch release lacks only costs time.
_PRELOADED = (
    "graphlathe.jobs.engine",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch._functorch.partitioners",
    "torch._inductor.codecache",
    "torch.export._trace",
    "torch.utils.flop_counter",
)


def _preload() -> None:
    # Torch's compiler modules may query a GPU as they load, and that would start CUDA.
    for name in _PRELOADED[:1] if os.environ.get("CUDA_VISIBLE_DEVICES") else _PRELOADED:
        with suppress(ImportError):  # The job then says what is missing.
            import_module(name)


if __name__ == "__main__":
    serve(lambda line: job.run(Assignment.model_validate_json(line)), _preload)
