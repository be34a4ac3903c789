"""Exports the benchmark models on first use, and keeps the files under `benchmarks/exports/`."""

from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import zoo
from benchmarks.fresh import FRESH, NARROW, UNSEEN, from_transformers, speech
from benchmarks.zoo import Builder, from_timm
from graphlathe.support.files import replacing

ZOO = list(zoo.MODELS)


class _Listener(torch.nn.Module):
    """A keyword spotter: convolutions along time, then a recurrent layer."""

    def __init__(self) -> None:
        super().__init__()
        nn = torch.nn
        self.front = nn.Sequential(nn.Conv1d(40, 128, 5, 2), nn.ReLU(), nn.Conv1d(128, 128, 5, 2))
        self.memory, self.words = nn.GRU(128, 128, batch_first=True), nn.Linear(128, 35)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.words(self.memory(self.front(x).relu().mT)[0].mean(1))


FOR_PHONES: dict[str, Builder] = {
    "resnet18": from_timm("resnet18"),
    "poolformer_s12": UNSEEN["poolformer_s12"],
    "vit_tiny": from_timm("vit_tiny_patch16_224"),
    "levit_128": UNSEEN["levit_128"],
    "pvt_v2_b0": from_timm("pvt_v2_b0"),
    "edgenext_xxs": from_timm("edgenext_xx_small", 256),
    "electra_small": UNSEEN["electra_small"],
    "llama": from_transformers(
        "LlamaModel",
        "LlamaConfig",
        **NARROW,
        num_key_value_heads=2,
        intermediate_size=704,
        use_cache=False,
    ),
    "conformer": from_transformers(
        "Wav2Vec2ConformerModel",
        "Wav2Vec2ConformerConfig",
        speech,
        **NARROW,
        intermediate_size=1024,
        conv_dim=[128] * 7,
        position_embeddings_type="rotary",
    ),
    "gru_listener": lambda: (_Listener(), (torch.randn(2, 40, 101),)),
}


MODELS = {name: make for each in (zoo.MODELS, *FRESH.values()) for name, make in each.items()}


def _small() -> zoo.Example:
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    return torch.nn.Sequential(*layers), (torch.randn(1, 3, 32, 32),)


def exported(name: str, batch: int = 1) -> Path:
    def program() -> torch.export.ExportedProgram:
        model, inputs = (MODELS | FOR_PHONES | {"small": _small})[name]()
        zoo.make_realistic(model, inputs)
        return torch.export.export(model, tuple(_batched(x, batch) for x in inputs))

    return export_once(f"{name}-{batch}", program)


def export_once(name: str, program: Callable[[], torch.export.ExportedProgram]) -> Path:
    path = Path(__file__).parent / "exports" / f"{name}.pt2"
    if not path.exists():
        torch.manual_seed(0)
        with replacing(path) as draft:
            torch.export.save(program(), draft)
    return path


def _batched(x: torch.Tensor, batch: int) -> torch.Tensor:
    return torch.cat([x.roll(shift, -1) for shift in range(batch)])
