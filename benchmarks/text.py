"""Pretrained text models with dynamic sizes, against the best peer at each size.

    python -m benchmarks.text [--format NAME] [embeddings | distilgpt2 | smollm2 ...]

Each model is optimized once, for the mix of its sizes. All runtimes get the same program. A decoder
takes and returns its cache, which is the form that the peers run best.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial

os.environ.pop("OMP_WAIT_POLICY", None)  # Sleeping threads would handicap AOTInductor alone.

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import export_once
from benchmarks.peers import NO_AUTOTUNE, against_best, matches
from benchmarks.rivals import rivals
from examples import embeddings
from graphlathe.archive.reader import read
from graphlathe.ir.calls import input_names

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
BATCHES = [(1, 8), (1, 32), (1, 128), (8, 32), (8, 128), (32, 256)]
PROMPT, GENERATED = 128, 32


class Step(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_step(name: str) -> torch.export.ExportedProgram:
    step, ids = Step(name), torch.arange(8)[None]
    with torch.no_grad():
        layers = step.model(ids[:, :5], use_cache=True).cache.layers
        past = [x.contiguous() for layer in layers for x in (layer.keys, layer.values)]
        new, old = (torch.export.Dim(word, max=511) for word in ("new", "old"))
        sizes = {1: new}, ({2: old},) * len(past)
        return torch.export.export(step, (ids, *past), dynamic_shapes=sizes)


def greedy(step: Callable, ids: torch.Tensor, *past: torch.Tensor) -> list[int]:
    tokens = []
    for _ in range(GENERATED):
        logits, *past = step(ids, *past)
        tokens.append(int(ids := logits.argmax(-1)))
    return tokens


def source_of(name: str):
    if name in DECODERS:
        return export_once(f"{name}-step", partial(export_step, DECODERS[name]))
    return export_once("minilm-dynamic", partial(embeddings.export, ENCODER))


def calls_of(name: str, program: torch.export.ExportedProgram) -> dict[str, tuple[float, list]]:
    """By a label, a weight and the inputs. Each size takes about the same share of the time."""
    words = partial(torch.randint, 1000, 20000)
    if name not in DECODERS:
        made = {size: [words(size), torch.ones(size, dtype=torch.int64)] for size in BATCHES}
        return {f"{b}x{n}": (1 / (b * n), inputs) for (b, n), inputs in made.items()}
    empty = [x[:, :, :0].contiguous() for x in program.example_inputs[0][1:]]
    prompt = [words((1, PROMPT)), *empty]
    past = [x.contiguous() for x in program.module()(*prompt)[1:]]
    return {"prompt": (1, prompt), "token": (GENERATED, [words((1, 1)), *past])}


@torch.no_grad()
def compare(name: str, format: str, autotune: bool) -> None:
    path = source_of(name)
    program, ratios = read(path).program, []
    calls, names, upload = calls_of(name, program), input_names(program), program.module()
    mix = [
        {"shapes": {n: list(x.shape) for n, x in zip(names, given, strict=True)}, "weight": weight}
        for weight, given in calls.values()
    ]
    ours, loaded = (
        graphlathe.optimize(path, format=format, workloads=mix).module(),
        [*rivals(path, tunes=autotune)],
    )
    for label, (_, inputs) in calls.items():
        expected = torch.utils._pytree.tree_leaves(upload(*inputs))
        peers = [(peer, rival(inputs)) for peer, rival in loaded]
        peers = [(peer, call) for peer, call in peers if matches(call, expected, 1e-3)]
        timing, best = against_best(partial(ours, *inputs), peers, 2)
        figures = timing.before.median_ms, timing.after.median_ms, timing.speedup
        print_row([name, label, best, *(f"{figure:.2f}" for figure in figures)])
        ratios.append(timing.speedup)
    if name in DECODERS:
        same = greedy(ours, *calls["prompt"][1]) == greedy(upload, *calls["prompt"][1])
        print_row([name, f"{GENERATED} tokens", "the same" if same else "DIFFERENT", "", "", ""])
    else:
        print_row([name, "Geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["embeddings", *DECODERS])
    parser.add_argument("--format", default="native")
    parser.add_argument("--no-autotune", dest="autotune", action="store_false", help=NO_AUTOTUNE)
    given = parser.parse_args()
    print_header()
    print_columns(["Model", "Call", "Best peer", "Peer ms", "Ours ms", "Over best peer"])
    for name in given.models:
        compare(name, given.format, given.autotune)


if __name__ == "__main__":
    main()
