"""Sets of ten models. Each round of tuning begins with a set that the project had never run."""

from collections.abc import Callable
from itertools import chain, pairwise

import torch

from benchmarks import zoo
from benchmarks.zoo import Builder, FirstOutput, from_timm, from_torchvision, image


def from_transformers(name: str, config: str, inputs: Builder | None = None, **settings) -> Builder:
    def build() -> zoo.Example:
        import transformers

        model = getattr(transformers, name)(getattr(transformers, config)(**settings))
        return FirstOutput(model), inputs() if inputs else (torch.randint(5, 20000, (1, 128)),)

    return build


def speech() -> tuple[torch.Tensor]:
    return (torch.randn(1, 32000),)


NARROW = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 4}


UNSEEN: dict[str, Builder] = {
    "efficientnet_b0": from_timm("efficientnet_b0"),
    "regnety_016": from_timm("regnety_016"),
    "ghostnet_100": from_timm("ghostnet_100"),
    "poolformer_s12": from_timm("poolformer_s12"),
    "levit_128": from_timm("levit_128"),
    "mixer_s16": from_timm("mixer_s16_224"),
    "inception_v3": from_timm("inception_v3", 299),
    "resnext50": from_torchvision("resnext50_32x4d"),
    "electra_small": from_transformers("ElectraForSequenceClassification", "ElectraConfig"),
    "mobilenet_v2": from_transformers(
        "MobileNetV2ForImageClassification", "MobileNetV2Config", image
    ),
}


class _UNet(torch.nn.Module):
    """The classic one, with transposed convolutions on the way up."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        nn = torch.nn

        def twice(inputs: int, outputs: int) -> torch.nn.Module:
            layers = (
                (nn.Conv2d(n, outputs, 3, padding=1), nn.InstanceNorm2d(outputs), nn.LeakyReLU())
                for n in (inputs, outputs)
            )
            return nn.Sequential(*chain(*layers))

        self.down = nn.ModuleList(twice(*pair) for pair in pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.mix = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.classes = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(torch.nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, mix in zip(self.up, self.mix, strict=True):
            x = mix(torch.cat([up(x), skips.pop()], 1))
        return self.classes(x)


SECOND: dict[str, Builder] = {
    "mixnet_s": from_timm("mixnet_s"),
    "seresnext26d": from_timm("seresnext26d_32x4d"),
    "efficientvit_b1": from_timm("efficientvit_b1"),
    "tiny_vit_5m": from_timm("tiny_vit_5m_224"),
    "coat_lite_tiny": from_timm("coat_lite_tiny"),
    "hrnet_w18_small": from_timm("hrnet_w18_small"),
    "classic_unet": lambda: (_UNet(), image(192)),
    "hubert": from_transformers(
        "HubertModel",
        "HubertConfig",
        speech,
        **NARROW,
        intermediate_size=1024,
        conv_dim=[256] * 7,
    ),
    "modernbert": from_transformers(
        "ModernBertModel", "ModernBertConfig", **NARROW, intermediate_size=768
    ),
    "convbert": from_transformers(
        "ConvBertModel", "ConvBertConfig", **NARROW, embedding_size=128, intermediate_size=1024
    ),
}


def _part(make: Callable[[], torch.nn.Module], *sizes: int) -> Builder:
    return lambda: (make(), (torch.randn(sizes),))


def _tiny_decoder() -> torch.nn.Module:
    from diffusers import AutoencoderTiny

    return AutoencoderTiny().decoder


def _vocoder() -> torch.nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=256))
    for layer in model.modules():  # Its own initial weights make the signal vanish.
        getattr(layer, "reset_parameters", lambda: None)()
    return model


_BART = {"d_model": 384, "use_cache": False} | {
    f"{side}_{name}": number
    for side in ("encoder", "decoder")
    for name, number in (("layers", 3), ("attention_heads", 6), ("ffn_dim", 1536))
}
_DPT = {"backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [32, 64, 128, 256]}
THIRD: dict[str, Builder] = {
    "repvit_m0_9": from_timm("repvit_m0_9"),
    "skresnet18": from_timm("skresnet18"),
    "davit_tiny": from_timm("davit_tiny"),
    "focalnet_tiny": from_timm("focalnet_tiny_srf"),
    "taesd_decoder": _part(_tiny_decoder, 1, 4, 16, 16),
    "dpt": from_transformers(
        "DPTForDepthEstimation",
        "DPTConfig",
        image,
        **NARROW | _DPT,
        intermediate_size=1024,
        image_size=224,
        fusion_hidden_size=64,
    ),
    "hifigan": _part(_vocoder, 1, 48, 80),
    "wavlm": from_transformers(
        "WavLMModel", "WavLMConfig", speech, **NARROW, intermediate_size=1024, conv_dim=[128] * 7
    ),
    "albert": from_transformers("AlbertModel", "AlbertConfig", **NARROW, intermediate_size=1024),
    "bart": from_transformers("BartModel", "BartConfig", **_BART),
}


class _Flow(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        from torchvision.models.optical_flow import raft_small

        self.model = raft_small()

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.model(first, second, num_flow_updates=3)[-1]


def _pyramid() -> zoo.Example:
    import transformers

    stages = {"depths": [1, 1, 2, 1], "hidden_sizes": [48, 96, 192, 384]}
    backbone = transformers.ConvNextV2Config(**stages, out_indices=[1, 2, 3, 4])
    head = {"hidden_size": 96, "use_auxiliary_head": False, "num_labels": 19}
    config = transformers.UperNetConfig(backbone_config=backbone, **head)
    return FirstOutput(transformers.UperNetForSemanticSegmentation(config)), image()


_DECODER = {**NARROW, "use_cache": False, "vocab_size": 20000}
FOURTH: dict[str, Builder] = {
    "mobileone_s1": from_timm("mobileone_s1"),
    "dpn68": from_timm("dpn68"),
    "twins_svt_small": from_timm("twins_svt_small"),
    "caformer_s18": from_timm("caformer_s18"),
    "upernet": _pyramid,
    "raft_small": lambda: (_Flow(), (*image(128), *image(128))),
    "sew": from_transformers("SEWModel", "SEWConfig", speech, **NARROW, intermediate_size=1024),
    "squeezebert": from_transformers(
        "SqueezeBertModel",
        "SqueezeBertConfig",
        **NARROW,
        embedding_size=256,
        intermediate_size=1024,
    ),
    "gemma2": from_transformers(
        "Gemma2Model", "Gemma2Config", **_DECODER, head_dim=64, intermediate_size=1024
    ),
    "olmo2": from_transformers("Olmo2Model", "Olmo2Config", **_DECODER, intermediate_size=1024),
}


def _video() -> torch.nn.Module:
    from torchvision.models.video import s3d

    return s3d().features


def _audio_decoder() -> torch.nn.Module:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig(encoder_hidden_size=8, decoder_hidden_size=256)).decoder


def _recurrent_image_model() -> zoo.Example:
    import timm

    return timm.create_model("sequencer2d_s", layers=[1, 1, 1, 1]), image(112)


def _tokens(count: int) -> Builder:
    return lambda: (torch.randint(5, 20000, (1, count)),)


FIFTH: dict[str, Builder] = {
    "vovnet19_dw": from_timm("ese_vovnet19b_dw"),
    "inception_next": from_timm("inception_next_atto"),
    "efficientformer_v2": from_timm("efficientformerv2_s0"),
    "mvit_v2": from_timm("mvitv2_tiny"),
    "sequencer": _recurrent_image_model,
    "s3d": _part(_video, 1, 3, 16, 96, 96),
    "dac_decoder": _part(_audio_decoder, 1, 128, 25),
    "mamba": from_transformers(
        "MambaModel",
        "MambaConfig",
        _tokens(32),
        hidden_size=256,
        num_hidden_layers=3,
        use_cache=False,
    ),
    "nystromformer": from_transformers(
        "NystromformerModel", "NystromformerConfig", **NARROW, intermediate_size=1024
    ),
    "bloom": from_transformers("BloomModel", "BloomConfig", **_DECODER),
}


def _volume_segmenter() -> torch.nn.Module:
    nn = torch.nn

    def block(inputs: int, outputs: int, stride: int = 1) -> list[torch.nn.Module]:
        return [nn.Conv3d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs), nn.PReLU()]

    down = [*block(1, 16), *block(16, 32, 2), *block(32, 32), *block(32, 64, 2), *block(64, 64)]
    up = [nn.ConvTranspose3d(64, 32, 2, 2), *block(32, 32), nn.ConvTranspose3d(32, 16, 2, 2)]
    return nn.Sequential(*down, *up, nn.Conv3d(16, 3, 1), nn.Softmax(1))


def _segment_anything() -> zoo.Example:
    import transformers

    sizes = {"image_size": 256, "mlp_dim": 1024, "window_size": 8, "global_attn_indexes": [1, 3]}
    config = transformers.SamVisionConfig(**NARROW, **sizes, initializer_range=0.02)
    return FirstOutput(transformers.SamVisionModel(config)), image(256)


SIXTH: dict[str, Builder] = {
    "starnet_s2": from_timm("starnet_s2"),
    "mobilevit_v2": from_timm("mobilevitv2_050", 256),
    "gcvit_xxtiny": from_timm("gcvit_xxtiny"),
    "selecsls42": from_timm("selecsls42b"),
    "sam_encoder": _segment_anything,
    "volume_segmenter": _part(_volume_segmenter, 1, 1, 32, 48, 48),
    "parakeet": from_transformers(
        "ParakeetEncoder",
        "ParakeetEncoderConfig",
        lambda: (torch.randn(1, 400, 80),),
        **NARROW,
        intermediate_size=1024,
    ),
    "rwkv": from_transformers(
        "RwkvModel",
        "RwkvConfig",
        _tokens(16),
        hidden_size=256,
        num_hidden_layers=3,
        use_cache=False,
    ),
    "mpnet": from_transformers("MPNetModel", "MPNetConfig", **NARROW, intermediate_size=1024),
    "phi3": from_transformers(
        "Phi3Model", "Phi3Config", **_DECODER, intermediate_size=1024, pad_token_id=0
    ),
}
FRESH = {
    "unseen": UNSEEN,
    "second": SECOND,
    "third": THIRD,
    "fourth": FOURTH,
    "fifth": FIFTH,
    "sixth": SIXTH,
}
