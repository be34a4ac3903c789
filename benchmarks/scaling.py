"""How one native bundle's time falls with its threads, beside the upload's in PyTorch.

python -m benchmarks.scaling [--batch N] [MODEL ...]
"""

import argparse
import os
import statistics
from functools import partial

import torch

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import exported
from graphlathe.archive.reader import read
from graphlathe.timing.turns import take_turns

MODELS = ["resnet50", "mobilenet_v3_large", "vit_small"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    given = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    print_header()
    print_columns(["Model", "Threads", "Native ms", "Over one thread", "Over PyTorch"])
    for name in given.models:
        path, alone = exported(name, given.batch), None
        result = graphlathe.optimize(path, format="native", threads=cores, tuning_seconds=0)
        upload = read(path).program
        for threads in (2**power for power in range(cores.bit_length())):
            torch.set_num_threads(threads)
            runs = graphlathe.load(result.path, threads=threads), upload.module()
            calls = [partial(run, *upload.example_inputs[0]) for run in runs]
            with torch.no_grad():
                ours, eager = map(statistics.median, take_turns(calls, "cpu", 1, least=5))
            alone = alone or ours
            print_row([name, threads, *(f"{x:.2f}" for x in (ours, alone / ours, eager / ours))])


if __name__ == "__main__":
    main()
