"""The zoo: one model of each family that servers run, with seeded random weights and inputs as users give them."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

Feed = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Family:
    make: Callable[[], Any]
    call: Callable[..., torch.Tensor]
    feed: Callable[[], Feed]
    largest_batch: int = 64
    crop: int | None = None  # for the CPU: the longest that an axis of the first input is, other than the batch


def _from(package: str, name: str, *arguments: Any, **options: Any) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module(package), name)(*arguments, **options)


def _transformer(name: str, config: str, **sizes: Any) -> Callable[[], Any]:
    return lambda: _from("transformers", name, _from("transformers", f"{config}Config", **sizes)())()


def _text(make: Callable[[], Any], batch: int, length: int, shortest: int) -> Family:
    """A padded batch, whose first sequence has the full length."""

    def feed() -> Feed:
        lengths = torch.randint(shortest, length + 1, (batch, 1))
        lengths[0] = length
        return {"ids": torch.randint(5, 28000, (batch, length)), "mask": (torch.arange(length) < lengths).long()}

    return Family(make, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0], feed, crop=512)


def _dense(make: Callable[[], Any], *shape: int, part: int | str | None = None, crop: int | None = None) -> Family:
    def call(model: Any, x: torch.Tensor) -> Any:
        return model(x) if part is None else model(x)[part]

    return Family(make, call, lambda: {"x": torch.randn(*shape)}, crop=crop)


def _timm(name: str, batch: int = 32, side: int = 224) -> Family:
    return _dense(_from("timm", "create_model", name), batch, 3, side, side)


class _Recommender(torch.nn.Module):
    """As DLRM: embeddings and a dense tower, their pairwise dot products, and a tower on top."""

    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(260_000, 64)
        self.bottom, self.top = self._tower(13, 512, 256, 64), self._tower(27 * 27 + 64, 1024, 512, 256, 16)

    @staticmethod
    def _tower(*widths: int) -> Any:
        layers = ((torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in pairwise(widths))
        return torch.nn.Sequential(*[each for layer in layers for each in layer][:-1])

    def forward(self, x: torch.Tensor, items: torch.Tensor) -> Any:
        dense = self.bottom(x)
        features = torch.cat([dense[:, None], self.table(items)], 1)
        return self.top(torch.cat([dense, (features @ features.transpose(1, 2)).flatten(1)], 1))


_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_DECODER = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8, "vocab_size": 30000}
_DECODER |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "use_cache": False}
_DEBERTA = {"num_hidden_layers": 6, "vocab_size": 30000, "relative_attention": True, "position_buckets": 256}
_DEBERTA_BIASES = {"pos_att_type": ["p2c", "c2p"], "share_att_key": True, "position_biased_input": False}
_T5 = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12, "feed_forward_proj": "gated-gelu"}
_BART = {"encoder_layers": 3, "decoder_layers": 3, "vocab_size": 30000}
_WHISPER = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
_VAE_BLOCKS = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_UNET = {"block_out_channels": (320, 640), "layers_per_block": 1, "cross_attention_dim": 768}
_UNET_BLOCKS = {"down_block_types": ("CrossAttnDownBlock2D",) * 2, "up_block_types": ("CrossAttnUpBlock2D",) * 2}

FAMILIES = {
    # Text.
    "bert": _text(_transformer("BertModel", "Bert"), 32, 256, 8),
    "modernbert": _text(_transformer("ModernBertModel", "ModernBert", num_hidden_layers=12), 4, 2048, 1024),
    "deberta": _text(_transformer("DebertaV2Model", "DebertaV2", **_BASE, **_DEBERTA, **_DEBERTA_BIASES), 16, 256, 128),
    "t5": _text(_transformer("T5EncoderModel", "T5", **_T5), 8, 512, 256),
    "qwen3": _text(_transformer("Qwen3Model", "Qwen3", **_DECODER), 4, 2048, 1024),
    "mpnet": _text(_transformer("MPNetModel", "MPNet", num_hidden_layers=6, max_position_embeddings=514), 16, 384, 64),
    "gpt2": _text(_transformer("GPT2Model", "GPT2", n_layer=6, use_cache=False), 8, 1024, 256),
    "gemma3": _text(_transformer("Gemma3TextModel", "Gemma3Text", **_DECODER, sliding_window=512), 4, 2048, 1024),
    "bart": _text(_transformer("BartModel", "Bart", **_BART, use_cache=False), 16, 256, 64),
    # Vision.
    "swin": _timm("swin_tiny_patch4_window7_224"),
    "convnext": _timm("convnext_tiny"),
    "efficientnet": _timm("efficientnet_b0"),
    "mobilenetv3": _timm("mobilenetv3_large_100"),
    "regnet": _timm("regnety_016"),
    "inception": _timm("inception_v3", side=299),
    "mixer": _timm("mixer_s16_224"),
    "poolformer": _timm("poolformer_s12"),
    "beit": _timm("beit_base_patch16_224"),
    "mobilevit": _timm("mobilevit_s", side=256),
    "clip": _dense(_transformer("CLIPVisionModel", "CLIPVision", num_hidden_layers=6), 64, 3, 224, 224, part=0),
    # Detection and segmentation.
    "darknet": _timm("cs3darknet_focus_m", 8, 640),
    "yolos": _dense(_transformer("YolosModel", "Yolos", num_hidden_layers=4), 2, 3, 512, 864, part=0),
    "segformer": _dense(_transformer("SegformerForSemanticSegmentation", "Segformer"), 8, 3, 512, 512, part=0),
    "deeplab": _dense(
        _from("torchvision.models.segmentation", "deeplabv3_resnet50", weights_backbone=None),
        4,
        3,
        512,
        512,
        part="out",
        crop=256,
    ),
    # Speech.
    "whisper": Family(
        _transformer("WhisperModel", "Whisper", **_WHISPER, decoder_layers=1, decoder_attention_heads=12),
        lambda model, x: model.encoder(x)[0],
        lambda: {"x": torch.randn(4, 80, 3000)},
    ),
    "wav2vec2": _dense(_transformer("Wav2Vec2Model", "Wav2Vec2"), 4, 160000, part=0, crop=48000),
    "conformer": _dense(
        _transformer("Wav2Vec2ConformerModel", "Wav2Vec2Conformer", num_hidden_layers=4), 4, 160000, part=0, crop=48000
    ),
    "hifigan": _dense(_transformer("SpeechT5HifiGan", "SpeechT5HifiGan", initializer_range=0.03), 4, 400, 80, crop=100),
    # Diffusion.
    "vae": Family(
        _from("diffusers", "AutoencoderKL", **_VAE, **_VAE_BLOCKS),
        lambda model, x: model.decode(x, return_dict=False)[0],
        lambda: {"x": torch.randn(2, 4, 64, 64)},
        largest_batch=4,
        crop=16,
    ),
    "unet": Family(
        _from("diffusers", "UNet2DConditionModel", **_UNET, **_UNET_BLOCKS),
        lambda model, x, t, c: model(x, t, c, return_dict=False)[0],
        lambda: {"x": torch.randn(2, 4, 64, 64), "t": torch.tensor([500.0, 500.0]), "c": torch.randn(2, 77, 768)},
        largest_batch=4,
        crop=32,
    ),
    "dit": Family(
        _from("diffusers", "DiTTransformer2DModel", num_layers=6),
        lambda model, x, t, c: model(x, t, c, return_dict=False)[0],
        lambda: {"x": torch.randn(16, 4, 32, 32), "t": torch.full((16,), 500), "c": torch.arange(16)},
    ),
    # Recurrent, and recommendation.
    "lstm": _dense(_from("torch.nn", "LSTM", 256, 512, 2, batch_first=True), 16, 200, 256, part=0),
    "gru": _dense(_from("torch.nn", "GRU", 128, 256, batch_first=True, bidirectional=True), 64, 100, 128, part=0),
    "dlrm": Family(
        _Recommender,
        lambda model, x, items: model(x, items),
        lambda: {"x": torch.randn(4096, 13), "items": torch.randint(0, 260_000, (4096, 26))},
        largest_batch=8192,
    ),
}

_BLOOM = {"vocab_size": 30000, "hidden_size": 1024, "n_layer": 6, "n_head": 16, "use_cache": False}
_NEOX = {"vocab_size": 30000, "hidden_size": 1280, "num_hidden_layers": 4, "num_attention_heads": 16}
_LRASPP = _from("torchvision.models.segmentation", "lraspp_mobilenet_v3_large", weights_backbone=None)

# No rule or cost is to be fitted to these. They show how far the others' speed carries over.
HELD_OUT = {
    "bloom": _text(_transformer("BloomModel", "Bloom", **_BLOOM), 8, 1024, 256),
    "neox": _text(
        _transformer("GPTNeoXModel", "GPTNeoX", **_NEOX, intermediate_size=5120, use_cache=False), 8, 512, 128
    ),
    "convbert": _text(_transformer("ConvBertModel", "ConvBert", num_hidden_layers=4), 16, 256, 64),
    "mobilebert": _text(_transformer("MobileBertModel", "MobileBert", num_hidden_layers=6), 32, 256, 64),
    "densenet": _timm("densenet121"),
    "maxvit": _timm("maxvit_nano_rw_256", side=256),
    "levit": _timm("levit_256"),
    "ghostnet": _timm("ghostnet_100"),
    "resnest": _timm("resnest26d"),
    "nfnet": _timm("nfnet_l0"),
    "xcit": _timm("xcit_tiny_12_p16_224"),
    "eva": _timm("eva02_tiny_patch14_224"),
    "shufflenet": _dense(_from("torchvision.models", "shufflenet_v2_x1_0"), 32, 3, 224, 224),
    "pvt": _timm("pvt_v2_b1"),
    "ast": _dense(_transformer("ASTModel", "AST", num_hidden_layers=4), 8, 1024, 128, part=0),
    "lraspp": _dense(_LRASPP, 8, 3, 512, 512, part="out"),
}


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.forward = function


def _operator(function: Callable[[torch.Tensor], Any], *shape: int) -> Family:
    return replace(_dense(lambda: _Function(function), *shape), largest_batch=2 * shape[0])


def _layer(name: str, *arguments: int, shape: tuple[int, ...], **options: int) -> Family:
    return replace(_dense(_from("torch.nn", name, *arguments, **options), *shape), largest_batch=2 * shape[0])


OPERATORS = {
    "mean": _operator(lambda x: x.mean((1, 2)), 2, 4096, 4096),
    "wide-softmax": _operator(lambda x: x.softmax(-1), 8, 151936),
    "channel-softmax": _operator(lambda x: x.softmax(1), 4, 150, 256, 256),
    "top-k": _operator(lambda x: x.topk(50)[0], 32, 151936),
    "cumsum": _operator(lambda x: x.cumsum(-1), 8, 262144),
    "transpose": _operator(lambda x: x.transpose(1, 2).contiguous(), 8, 2048, 2048),
    "resize": _operator(partial(torch.nn.functional.interpolate, scale_factor=2.0, mode="bilinear"), 8, 64, 256, 256),
    "depthwise": _layer("Conv2d", 192, 192, 7, padding=3, groups=192, shape=(32, 192, 56, 56)),
    "grouped": _layer("Conv2d", 256, 256, 3, padding=1, groups=32, shape=(32, 256, 56, 56)),
    "conv-transpose": _layer("ConvTranspose1d", 256, 128, 16, 8, 4, shape=(4, 256, 4096)),
    "lstm-layer": FAMILIES["lstm"],
    "conv3d": _layer("Conv3d", 32, 32, 3, padding=1, shape=(2, 32, 64, 64, 64)),
}


def _drop_repeats(model: torch.nn.Module) -> None:
    """Keeps two of each run of layers whose weights have the same shapes."""
    for layers in [each for each in model.modules() if isinstance(each, torch.nn.ModuleList | torch.nn.Sequential)]:
        shapes = [[weight.shape for weight in layer.parameters()] for layer in layers]
        for position in reversed(range(2, len(layers))):
            is_block = shapes[position] and not isinstance(layers[position], torch.nn.Sequential)  # as branches are
            if is_block and shapes[position] == shapes[position - 1] == shapes[position - 2]:
                del layers[position]


def _calibrate_once(norm: Any, inputs: tuple[torch.Tensor]) -> None:
    """Takes the batch's statistics, except after a global pool.

    All random images pool to nearly the same values, and dividing by their deviation would amplify rounding errors.
    """
    (x,) = inputs
    if x[0, 0].numel() > 1:
        norm.running_var, norm.running_mean = torch.var_mean(x, [0, *range(2, x.ndim)])
    norm._forward_pre_hooks.clear()


class Module(torch.nn.Module):
    """A family's model, with weights that fp16 holds exactly, and its inputs as `feed`.

    On the CPU it has a batch of 2, cropped inputs, and few repeated layers.
    """

    def __init__(self, family: Family, device: str = "cuda") -> None:
        super().__init__()
        torch.manual_seed(0)
        self.family, self.device, self.feed, self.inner = family, device, family.feed(), family.make()
        if device == "cpu":
            _drop_repeats(self.inner)
            shape = next(iter(self.feed.values())).shape
            cropped = (slice(2), *[slice(family.crop)] * (len(shape) - 1))
            self.feed = {name: each[cropped] if each.shape == shape else each[:2] for name, each in self.feed.items()}
        self.feed = {name: each.contiguous().to(device) for name, each in self.feed.items()}
        self.to(device)
        self.requires_grad_(False)
        # Fresh biases and norms are all zeros or ones, and some heads are zeros. Trained ones are not.
        for tensor in (each for each in self.parameters() if each.ndim == 1 or not each.any()):
            tensor += 0.02 * torch.randn_like(tensor)
        self.eval()
        # With fresh statistics, a deep convolutional model's values vanish. With centred ones, each random layer
        # amplifies the rounding errors before it, until no fp16 result can be checked.
        norms = [each for each in self.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.bias += 1
            norm.register_forward_pre_hook(_calibrate_once)
        if norms:
            self(*self.feed.values())
        self.half().float()

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.family.call(self.inner, *tensors)

    def export(self, path: Path) -> dict[str, dict[str, int]]:
        """Writes it with a dynamic batch and length of text. Returns the recipe's `dims`."""
        is_text, first = "ids" in self.feed, next(iter(self.feed.values()))
        axes = tuple({0: "batch", 1: "length"} if is_text else {0: "batch"} for _ in self.feed)
        example = tuple((each[:2, :160] if is_text else each[:2]).contiguous().cpu() for each in self.feed.values())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = {"input_names": list(self.feed), "output_names": ["y"]}
            torch.onnx.export(self.cpu(), example, path, dynamic_shapes=(axes,), verbose=False, **names)
        self.to(self.device)
        dims = {"batch": {"min": 1, "max": self.family.largest_batch, "typical": len(first)}}
        length = {"min": 1, "max": max(512, first.shape[1]), "typical": first.shape[1]}
        return dims | ({"length": length} if is_text else {})
