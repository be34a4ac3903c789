"""Everything to check and time on a GPU: its tests, a sandboxed job in each format, and models.

    python -m benchmarks.gpu [--rehearse] [--only WORD] [MODEL ...]

Compiling uses every core, and all else is paused while a model is timed. Each result is written as
soon as it is known. The rehearsal needs no GPU: it takes the passes through pretended CUDA tensors,
and runs the other steps on the CPU.
"""

import argparse
import json
import os
import statistics
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.common import print_columns, print_header, print_row
from benchmarks.gpu import checks, comparison, pretending
from benchmarks.gpu.tasks import Failed, Task, outcomes
from graphlathe.catalog.runtimes import buildable
from graphlathe_workers.devices import Machine

MODELS = ["vit_small", "repvgg_a0", "distilbert", "mixer_s16", "poolformer_s12", "resnet50"]
REHEARSED = ["squeezenet1_1", "mobilenet_v3_large"]
REHEARSED_JOBS = ["pt2", "native", "aoti", "split"]
TESTS = ["hard_cases", "other_sizes", "not hard_cases and not other_sizes"]


def real_tasks(given: argparse.Namespace) -> list[Task]:
    tasks = [Task(f"tests {words}", partial(checks.tests, words)) for words in TESTS]
    tasks += [Task(f"job {f}", partial(checks.worker_job, f, "cuda")) for f in buildable("cuda")]
    for each in product(given.models or MODELS, given.batches, given.precisions):
        name = " ".join(map(str, ("model", *each)))
        tasks.append(Task(name, partial(comparison.compare, *each, "cuda"), times=True))
    return tasks


def rehearsed_tasks(given: argparse.Namespace) -> list[Task]:
    return [
        Task("model small", partial(comparison.compare, "small", 1, "original", "cpu"), True),
        *(
            Task(f"passes {name}", partial(pretending.take_through_the_passes, name))
            for name in given.models or REHEARSED
        ),
        *(Task(f"job {f}", partial(checks.worker_job, f, "cpu")) for f in REHEARSED_JOBS),
        Task("forks", pretending.forks_start_no_cuda),
        Task("tests", partial(checks.tests, "test_cuda")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", action="append", help="run the tasks with this in their name")
    parser.add_argument("--batches", type=json.loads, default=[1, 32], help="such as [1,32]")
    parser.add_argument("--precisions", type=str.split, default=["original", "fp16"])
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/exports/gpu"))
    given = parser.parse_args()
    print_header()
    if not given.rehearse:
        print(Machine.find(["cuda"]).devices["cuda"], "\n")
    tasks = (rehearsed_tasks if given.rehearse else real_tasks)(given)
    tasks = [t for t in tasks if not given.only or any(word in t.name for word in given.only)]
    # The tasks fill the cores between them.
    share = max(1, len(os.sched_getaffinity(0)) // len(tasks))
    os.environ.update(OMP_NUM_THREADS=str(share), TORCHINDUCTOR_COMPILE_THREADS=str(share))
    given.output.mkdir(parents=True, exist_ok=True)
    columns, ratios, failures = comparison.COLUMNS[:-1], defaultdict(list), 0
    print_columns(columns)
    with (given.output / "results.jsonl").open("w", buffering=1) as results:
        for task, outcome in outcomes(tasks, given.output, 60 * given.minutes):
            print(json.dumps({task.name: outcome}, default=vars), file=results)
            if isinstance(outcome, dict):
                cells = [outcome[column] for column in columns]
                print_row(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells)
                ratios[outcome["Precision"], outcome["Batch"]].append(outcome["Over best peer"])
            else:
                failed = isinstance(outcome, Failed)
                print_row([task.name, f"FAILED: {outcome.reason[:300]}" if failed else outcome])
                failures += failed
    for (precision, batch), own in sorted(ratios.items()):
        mean = statistics.geometric_mean(own)
        print(f"{precision}, batch {batch}: {mean:.2f}x the best peer, over {len(own)} models")
    raise SystemExit(failures and f"{failures} failed. Their logs are in {given.output}.")


if __name__ == "__main__":
    main()
