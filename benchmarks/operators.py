"""Compares every operator case with PyTorch on a runtime, and writes that runtime's table.

    python -m benchmarks.operators [--only OPERATOR] [--dtype NAME] RUNTIME ...

Run it after adding a case or a respelling, and for a new release of a runtime. The tables are
written after each dtype, the commonest first. `--dtype` goes on with a run that was cut short.
"""

import argparse
import inspect
import json
import logging
import multiprocessing
import os
import warnings
from collections import defaultdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from graphlathe.backends.conforming import conform
from graphlathe.backends.protocol import backend_of
from graphlathe.backends.respellings import RESPELLINGS
from graphlathe.backends.trust import TABLE, Table, Trust
from graphlathe.bundles.calling import Restored
from graphlathe.catalog.runtimes import RUNTIMES
from graphlathe.ir.nodes import short_name
from graphlathe.support.wording import root_cause
from tests.operators.differential import RANK, Trial, all_trials, built, compare, program_of
from tests.operators.values import DTYPES
from tests.support import list_operators_once

# A compiler's start-up is shared among this many cases. A batch that fails is halved.
BATCH = 64
HANG_SECONDS = 600


class Respelling(Table):
    """Respells the operator that is tried, and trusts all else."""

    def trust(self, node):
        return Trust.RESPELLED if short_name(node) in RESPELLINGS else Trust.AGREES

    def can_respell(self, node):
        return True


def _run(name: str, trials: list[Trial], respelled: bool) -> list[tuple[Trust, str]]:
    flat = program_of(trials)
    if respelled:
        conform(flat, Respelling({}))
    return compare(trials, Restored(built(backend_of(RUNTIMES[name]), flat), flat.signature))


def _serve(name: str, trials: list[Trial], pipe) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    while True:
        indices, respelled = pipe.recv()
        try:
            pipe.send(_run(name, [trials[index] for index in indices], respelled))
        except Exception as error:
            pipe.send(f"does not run ({root_cause(error)[:90]})")


_OUTCOMES: dict[tuple[str, bool], dict[Trial, tuple[Trust, str]]] = defaultdict(dict)


def measure(name: str, trials: list[Trial], respelled: bool) -> dict:
    """In another process, which is replaced when a runtime crashes it."""
    found, child = _OUTCOMES[name, respelled], None
    chosen = [index for index, trial in enumerate(trials) if trial not in found]
    size = BATCH if RUNTIMES[name].compiles_cpp else 4
    pending = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    while pending:
        if child is None:
            pipe, far = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(
                None, _serve, args=(name, trials, far)
            )
            child.start()
            far.close()
        batch = pending.pop(0)
        pipe.send((batch, respelled))
        try:
            answer = pipe.recv() if pipe.poll(HANG_SECONDS) else None
        except EOFError:
            answer = None
        if answer is None:
            child.kill()
            child, answer = None, "crashes or hangs"
        if not isinstance(answer, str):
            found |= dict(zip((trials[index] for index in batch), answer, strict=True))
        elif len(batch) == 1:
            found[trials[batch[0]]] = Trust.OUT, answer
        else:
            step = -(-len(batch) // 4)
            pending[:0] = [batch[start : start + step] for start in range(0, len(batch), step)]
    if child:
        child.kill()
    return found


def worst(found: dict) -> dict:
    """By key and dtype. A case that fails loudly harms nobody, so it counts only if all do."""
    entries = {}

    def order(item: tuple) -> int:
        level, why = item[1]
        return -1 if why.startswith("does not run") else RANK(level)

    for trial, outcome in sorted(found.items(), key=order):
        entries |= dict.fromkeys(trial.entries, outcome)
    return entries


def table_rows(name: str, trials: list[Trial]) -> dict[str, dict[str, str]]:
    raw = worst(measure(name, trials, respelled=False))
    doubted = [
        trial
        for trial in trials
        if short_name(trial.node) in RESPELLINGS
        and any(raw[entry][0] is not Trust.AGREES for entry in trial.entries)
    ]
    respelled = worst(measure(name, doubted, respelled=True))
    rows: dict = defaultdict(lambda: defaultdict(list))
    for (key, dtype), (level, why) in sorted(raw.items(), key=lambda item: RANK(item[1][0])):
        second = respelled.get((key, dtype), (Trust.OUT,))[0]
        if RANK(second) < RANK(level) and RANK(second) <= RANK(Trust.FINITE):
            if level in (Trust.FINITE, Trust.ROUGH):
                rows[key]["careful"].append(dtype)
            else:
                level = Trust.RESPELLED
        rows[key][level.value].append(dtype)
        # The commonest type's reason, or else the first one.
        if level not in (Trust.AGREES, Trust.FINITE) and (
            dtype == "float32" or "why" not in rows[key]
        ):
            rows[key]["why"] = [why]
    return {key: {k: " ".join(sorted(v)) for k, v in row.items()} for key, row in rows.items()}


def least_trusted(first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
    """Two rows of one operator as one."""
    levels = {
        dtype: (level, dtype in row.get("careful", "").split())
        for level in Trust
        for row in (second, first)
        for dtype in row.get(level, "").split()
    }
    cells = {"careful": [dtype for dtype, (_, careful) in levels.items() if careful]}
    cells |= {each.value: [d for d in levels if levels[d][0] is each] for each in Trust}
    why = first.get("why") or second.get("why")
    row = {name: " ".join(sorted(dtypes)) for name, dtypes in cells.items() if dtypes}
    return row | ({"why": why} if why else {})


def write_table(name: str, trials: list[Trial], partly: bool, adding: bool) -> None:
    backend = backend_of(RUNTIMES[name])
    path, old = Path(inspect.getfile(type(backend))).with_name(TABLE), backend.operators()
    trials = [t for t in trials if not {name for _, name in t.entries} & {*old.lacks.split()}]
    trials = [t for t in trials if str(t.dtype).removeprefix("torch.") not in old.lacks.split()]
    for trial in trials:
        trial.bits = old.integer_bits
    rows = table_rows(name, trials)
    if adding:
        rows = {key: least_trusted(old.operators.get(key, {}), row) for key, row in rows.items()}
    rows = (old.operators if partly or adding else {}) | rows
    packages = ", ".join(f"{each} {version(each)}" for each in ("torch", *RUNTIMES[name].modules))
    lines = [f"# Written by `python -m benchmarks.operators {name}`, with {packages}."]
    lines += [f"{key} = {json.dumps(v)}" for key, v in vars(old).items() if key != "operators"]
    lines += ["", "[operators]"]
    for key, row in sorted(rows.items()):
        cells = ", ".join(f"{level} = {json.dumps(text)}" for level, text in row.items())
        lines.append(f"{json.dumps(key)} = {{ {cells} }}")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    counts = {
        level.value: sum(len(r.get(level, "").split()) for r in rows.values()) for level in Trust
    }
    print(f"{name}: {len(trials)} cases; operators by dtype: {counts}", flush=True)


def _hasten_builds() -> None:
    list_operators_once()
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtimes", nargs="+")
    parser.add_argument("--only", action="append", default=[], help="keep the other rows")
    parser.add_argument("--dtype", action="append", default=[], help="add to the rows")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)  # OpenMP's threads would not survive the forks.
    _hasten_builds()
    everything, trials = all_trials(given.only), []
    for dtype in [getattr(torch, name) for name in given.dtype] or DTYPES:
        trials += [trial for trial in everything if trial.dtype == dtype and trial.node]
        for name in given.runtimes:
            write_table(name, trials, bool(given.only), bool(given.dtype))


if __name__ == "__main__":
    main()
