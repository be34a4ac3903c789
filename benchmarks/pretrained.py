"""Pretrained models with real inputs. They are downloaded from Hugging Face on first use.

The photographs are those that scikit-image ships, which its documentation credits. The text is
Python's language reference, from `pydoc_data` (Python Software Foundation).
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.models import export_once
from benchmarks.zoo import FirstOutput

_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle", "camera")
_TOKENS = 96


def photographs(count: int) -> list[torch.Tensor]:
    """Random crops, normalized as for ImageNet."""
    import skimage.data
    from torchvision.transforms import v2

    wholes = [getattr(skimage.data, name)() for name in _PHOTOGRAPHS]
    wholes = [v2.functional.to_image(x[0] if isinstance(x, tuple) else x) for x in wholes]
    steps = [v2.RGB(), v2.RandomResizedCrop(224, (0.15, 1)), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    crop = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    torch.manual_seed(0)
    chosen = torch.randint(len(wholes), (count,))
    return [crop(wholes[at])[None].clone(memory_format=torch.contiguous_format) for at in chosen]


def passages(name: str, count: int) -> list[torch.Tensor]:
    """Of a fixed length. No two overlap."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    words = " ".join(topics[key] for key in sorted(topics)).split()
    texts = [" ".join(words[at : at + 2 * _TOKENS]) for at in range(0, len(words), 2 * _TOKENS)]
    order = torch.randperm(len(texts) - 1, generator=torch.Generator().manual_seed(0))[:count]
    encode = partial(tokenizer, truncation=True, max_length=_TOKENS, return_tensors="pt")
    return [encode(texts[at]).input_ids for at in order]


def _timm(name: str) -> torch.nn.Module:
    import timm

    return timm.create_model(name.removeprefix("timm/"), pretrained=True)


def _transformer(name: str, kind: str = "AutoModel", **settings: bool) -> torch.nn.Module:
    import transformers

    return FirstOutput(getattr(transformers, kind).from_pretrained(name, **settings))


# Each with whether it reads text.
MODELS: dict[str, tuple[Callable[[str], torch.nn.Module], bool]] = {
    "timm/resnet18.a1_in1k": (_timm, False),
    "timm/resnet50.a1_in1k": (_timm, False),
    "facebook/dinov2-small": (_transformer, False),
    "sentence-transformers/all-MiniLM-L6-v2": (_transformer, True),
    "distilbert/distilbert-base-uncased": (_transformer, True),
    "distilbert/distilgpt2": (
        partial(_transformer, kind="AutoModelForCausalLM", use_cache=False),
        True,
    ),
}


def with_inputs(name: str, count: int) -> tuple[Path, list[torch.Tensor]]:
    build, reads_text = MODELS[name]
    inputs = passages(name, count) if reads_text else photographs(count)
    path = export_once(
        f"pretrained-{name.partition('/')[2]}",
        lambda: torch.export.export(build(name).eval(), (inputs[0],)),
    )
    return path, inputs
