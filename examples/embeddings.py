"""Sentence embeddings for any batch and length.

python examples/embeddings.py [MODEL]
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import graphlathe


class Embedder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name).eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.model(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def export(name: str) -> torch.export.ExportedProgram:
    ids = torch.arange(4 * 32).reshape(4, 32) % 50
    sizes = {0: torch.export.Dim("batch", max=256), 1: torch.export.Dim("length", max=256)}
    sample = ids, torch.ones_like(ids)
    return torch.export.export(Embedder(name), sample, dynamic_shapes=(sizes, sizes))


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    graphlathe.optimize(export(name), "embedder.fast", format="native")

    # From here on, a server needs no torch.
    embed, tokenizer = graphlathe.load("embedder.fast"), AutoTokenizer.from_pretrained(name)
    texts = ["the cat sleeps", "a kitten is having a nap", "shares fell"]
    tokens = tokenizer(texts, padding=True, return_tensors="np")
    vectors = embed(tokens["input_ids"], tokens["attention_mask"])
    for text, likeness in zip(texts, vectors @ vectors[0], strict=True):
        print(f"{likeness:.3f} {text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
