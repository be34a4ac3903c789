"""Architectures outside the zoo, of every kind that people export."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.export import Dim

from benchmarks.models import export_once
from benchmarks.zoo import FirstOutput, image, make_realistic


@dataclass
class Example:
    model: nn.Module
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic: Any = None


class Call(nn.Module):
    """Holds a model whose own signature export cannot save."""

    def __init__(self, model: nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def realistic(model: nn.Module, args: tuple, dynamic: Any = None) -> Example:
    make_realistic(model, args)
    return Example(model, args, dynamic=dynamic)


def from_timm(name: str, size: int = 224) -> Callable[[], Example]:
    return lambda: realistic(timm.create_model(name), image(size))


def from_torchvision(name: str, shape: tuple[int, ...], **settings: Any) -> Callable[[], Example]:
    return lambda: realistic(torchvision.models.get_model(name, **settings), (torch.randn(shape),))


def configured(name: str, **settings: Any) -> nn.Module:
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


def hugging_face(name: str, inputs: Callable[[], dict], **settings: Any) -> Callable[[], Example]:
    return lambda: Example(configured(name, **settings), kwargs=inputs())


def pretrained(kind: str, name: str, inputs: Callable[[], dict]) -> Callable[[], Example]:
    return lambda: Example(
        getattr(transformers, kind).from_pretrained(name).eval(), kwargs=inputs()
    )


def pixels(size: int = 224) -> Callable[[], dict]:
    return lambda: {"pixel_values": image(size)[0]}


def text(**more: Any) -> Callable[[], dict]:
    ids = torch.arange(5, 69).reshape(2, 32)
    return lambda: {"input_ids": ids, "attention_mask": torch.ones_like(ids), **more}


def decoder(name: str, **settings: Any) -> Callable[[], Example]:
    """One step of generation, with the cache's tensors as inputs and outputs."""

    def step(model: nn.Module, ids: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = transformers.DynamicCache(config=model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    def build() -> Example:
        past = [torch.randn(1, 2, 12, 32) for _ in range(4)]
        dynamic = ((None, *[{2: Dim("past", min=2, max=512)}] * 4),)
        model = configured(name, **SMALL, num_key_value_heads=2, head_dim=32, **settings)
        return Example(Call(model, step), (torch.tensor([[7]]), *past), dynamic=dynamic)

    return build


def static_cache() -> Example:
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = configured("LlamaForCausalLM", **SMALL, num_key_value_heads=2)
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 64, "device": "cpu"},
    )
    inputs = {"input_ids": torch.tensor([[7]]), "cache_position": torch.tensor([0])}
    return Example(TorchExportableModuleWithStaticCache(model), kwargs=inputs)


def quantized(name: str) -> Callable[[], Example]:
    def build() -> Example:
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        example = from_torchvision(name, (1, 3, 96, 96))()
        quantizer = x86.X86InductorQuantizer()
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
        prepared = prepare_pt2e(
            torch.export.export(example.model, example.args).module(), quantizer
        )
        prepared(*example.args)
        return Example(convert_pt2e(prepared), example.args)

    return build


def in_type(build: Callable[[], Example], dtype: torch.dtype) -> Callable[[], Example]:
    def cast() -> Example:
        example = build()
        return Example(example.model.to(dtype), tuple(x.to(dtype) for x in example.args))

    return cast


def dynamic_image(model: Callable[[], nn.Module], axes: tuple[int, ...]) -> Callable[[], Example]:
    x = torch.randn(2, 3, 96, 128)
    return lambda: realistic(model(), (x,), (dict.fromkeys(axes, Dim.AUTO),))


def detector(name: str) -> Callable[[], Example]:
    def heads(model: nn.Module, x: torch.Tensor) -> Any:
        return model.head(list(model.backbone(x).values()))

    return lambda: realistic(
        Call(torchvision.models.get_model(name, weights_backbone=None, num_classes=5), heads),
        image(320 if "ssd" in name else 160),
    )


def boxes_with_nms() -> Example:
    def detect(model: nn.Module, x: torch.Tensor) -> Any:
        raw = model(x)[-2][0, :5].flatten(1).t()
        boxes = torch.cat([raw[:, :2], raw[:, :2] + raw[:, 2:4].abs() + 1], 1)
        return boxes[torchvision.ops.nms(boxes, raw[:, 4], 0.5)]

    return realistic(Call(timm.create_model("cspresnet50", features_only=True), detect), image(128))


def conditioned_unet() -> Example:
    model = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=64,
    )
    inputs = (torch.randn(1, 4, 16, 16), torch.tensor([10.0]), torch.randn(1, 7, 64))
    return Example(FirstOutput(model).eval(), inputs)


def diffusion_transformer() -> Example:
    model = diffusers.DiTTransformer2DModel(4, 32, num_layers=2, sample_size=16)
    return Example(FirstOutput(model).eval(), (torch.randn(1, 4, 16, 16), *[torch.tensor([3])] * 2))


SMALL = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
}
CLIP, HALF = (1, 3, 8, 64, 64), (1, 3, 128, 128)
SEGMENT = {"weights_backbone": None}

# Kind -> name -> builder.
ARCHITECTURES: dict[str, dict[str, Callable[[], Example]]] = {
    "classification": {
        "efficientnetv2_tf": from_timm("tf_efficientnetv2_b0", 128),
        "maxvit_pico": from_timm("maxvit_pico_rw_256", 256),
        "edgenext": from_timm("edgenext_xx_small", 256),
        "fastvit": from_timm("fastvit_t8", 128),
        "res2net": from_timm("res2net50_48w_2s", 128),
        "resnest": from_timm("resnest14d", 128),
        "nfnet": from_timm("nf_regnet_b0", 128),
        "xcit": from_timm("xcit_nano_12_p16_224"),
        "googlenet": from_torchvision("googlenet", HALF, init_weights=True, aux_logits=False),
        "alexnet": from_torchvision("alexnet", HALF),
    },
    "detection": {
        "detr-resnet-50": pretrained(
            "DetrForObjectDetection", "facebook/detr-resnet-50", pixels(256)
        ),
        "ssdlite": detector("ssdlite320_mobilenet_v3_large"),
        "fcos": detector("fcos_resnet50_fpn"),
        "yolos": hugging_face(
            "YolosForObjectDetection", pixels(128), **SMALL, image_size=[96, 160]
        ),
        "cspresnet with nms": boxes_with_nms,
    },
    "segmentation": {
        "deeplabv3": from_torchvision("deeplabv3_mobilenet_v3_large", HALF, **SEGMENT),
        "fcn": from_torchvision("fcn_resnet50", HALF, **SEGMENT),
        "glpn": hugging_face("GLPNForDepthEstimation", pixels(128)),
    },
    "super-resolution": {
        "swin2sr": hugging_face(
            "Swin2SRForImageSuperResolution", pixels(32), embed_dim=48, depths=[2], num_heads=[4]
        ),
    },
    "video": {
        "r2plus1d": from_torchvision("r2plus1d_18", CLIP),
        "mc3": from_torchvision("mc3_18", CLIP),
        "videomae": hugging_face(
            "VideoMAEForVideoClassification",
            lambda: {"pixel_values": torch.randn(1, 4, 3, 64, 64)},
            **SMALL,
            image_size=64,
            num_frames=4,
        ),
    },
    "audio": {
        "whisper-tiny": pretrained(
            "WhisperForConditionalGeneration",
            "openai/whisper-tiny",
            lambda: {
                "input_features": torch.randn(1, 80, 3000),
                "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
                "use_cache": False,
            },
        ),
        "wav2vec2": hugging_face(
            "Wav2Vec2ForCTC", lambda: {"input_values": torch.randn(1, 8000)}, **SMALL
        ),
        "ast": hugging_face(
            "ASTForAudioClassification",
            lambda: {"input_values": torch.randn(1, 100, 128)},
            **SMALL,
            max_length=100,
        ),
    },
    "language": {
        "distilgpt2": pretrained("GPT2LMHeadModel", "distilbert/distilgpt2", text(use_cache=False)),
        "llama, KV cache": decoder("LlamaForCausalLM"),
        "qwen3, KV cache": decoder("Qwen3ForCausalLM", vocab_size=4000),
        "llama, static cache": static_cache,
        "t5 encoder": hugging_face("T5EncoderModel", text(), num_layers=2),
        "deberta": hugging_face("DebertaV2Model", text(), **SMALL, relative_attention=True),
        "mobilebert": hugging_face("MobileBertModel", text(), num_hidden_layers=3),
    },
    "diffusion": {
        "conditioned unet": conditioned_unet,
        "autoencoder": lambda: Example(FirstOutput(diffusers.AutoencoderKL()).eval(), image(32)),
        "dit": diffusion_transformer,
    },
    "quantized": {
        "squeezenet PT2E": quantized("squeezenet1_0"),
        "mnasnet PT2E": quantized("mnasnet0_5"),
    },
    "half precision": {
        "resnet18 float16": in_type(from_timm("resnet18", 64), torch.float16),
        "deit bfloat16": in_type(from_timm("deit_tiny_patch16_224"), torch.bfloat16),
    },
    "dynamic": {
        "rexnet, batch": dynamic_image(lambda: timm.create_model("rexnet_100"), (0,)),
        "dla, all sizes": dynamic_image(lambda: timm.create_model("dla46_c"), (0, 2, 3)),
        "pvt, all sizes": dynamic_image(lambda: timm.create_model("pvt_v2_b0"), (0, 2, 3)),
    },
}
BUILDERS = {name: build for kind in ARCHITECTURES.values() for name, build in kind.items()}


def exported(name: str) -> Path:
    def program() -> torch.export.ExportedProgram:
        example = BUILDERS[name]()
        return torch.export.export(
            example.model, example.args, example.kwargs, dynamic_shapes=example.dynamic
        )

    return export_once(name.replace(",", "").replace(" ", "-"), program)
