"""Greedy text generation. The result holds the key-value cache, and fills it in place.

python examples/generation.py [MODEL] [PROMPT]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import graphlathe

LONGEST = 256


def export(name: str) -> torch.export.ExportedProgram:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=LONGEST)
    length = torch.export.Dim("length", max=LONGEST - 1)
    sample = {"input_ids": torch.arange(8)[None], "cache_position": torch.arange(8)}
    sizes = {"input_ids": {1: length}, "cache_position": {0: length}}
    with torch.no_grad():
        return torch.export.export(step, (), sample, dynamic_shapes=sizes)


def generate(step, prompt: list[int], count: int) -> list[int]:
    tokens, done = list(prompt), 0
    for _ in range(count):
        ids, places = torch.tensor([tokens[done:]]), torch.arange(done, len(tokens))
        done = len(tokens)
        tokens.append(int(step(input_ids=ids, cache_position=places)[0, -1].argmax()))
    return tokens


def main(name: str = "distilbert/distilgpt2", prompt: str = "the cat") -> None:
    # One prompt for each 20 tokens that are generated.
    mix = [
        {"shapes": {"input_ids": [1, 64]}, "weight": 1},
        {"shapes": {"input_ids": [1, 1]}, "weight": 20},
    ]
    result = graphlathe.optimize(export(name), format="native", workloads=mix)
    tokenizer = AutoTokenizer.from_pretrained(name)
    print(tokenizer.decode(generate(result.module(), tokenizer.encode(prompt), 20)))


if __name__ == "__main__":
    main(*sys.argv[1:])
