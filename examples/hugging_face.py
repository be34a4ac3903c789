"""Exports a language model as transformers itself does, and checks it on your own text.

python examples/hugging_face.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.integrations.executorch import export_with_dynamic_cache

import graphlathe


def main(name: str = "distilbert/distilgpt2") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)("the cat sleeps", return_tensors="pt")
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    torch.export.save(export_with_dynamic_cache(model, ids, mask), "model.pt2")
    call = {"input_ids": ids, "attention_mask": mask, "use_cache": True}
    call["cache"] = DynamicCache(config=model.config)
    torch.save(call, "inputs.pt")

    # The same as: graphlathe optimize model.pt2 -o model.fast --format native --inputs inputs.pt
    graphlathe.optimize("model.pt2", "model.fast", format="native", inputs="inputs.pt")
    output = graphlathe.load("model.fast")(**call)
    print(f"next token {output.logits[0, -1].argmax()}, {output.cache.get_seq_length()} cached")


if __name__ == "__main__":
    main(*sys.argv[1:])
