"""The GPU benchmark's PyTorch modules, with seeded random weights. Each has one input and one output."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch


def _torchvision(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model(name)


def _vit() -> Any:
    import timm

    return timm.create_model("vit_base_patch16_224")


def _bert(**sizes: int) -> Any:
    import transformers

    return transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)


def _gpt2() -> Any:
    import transformers

    return transformers.GPT2Model(transformers.GPT2Config(use_cache=False))


CONVOLUTIONAL_MODELS = {"resnet50": "resnet50", "resnext50": "resnext50_32x4d", "mobilenet": "mobilenet_v2"}
IMAGE_MODELS: dict[str, Callable[[], Any]] = {
    "vit": _vit,
    **{name: partial(_torchvision, theirs) for name, theirs in CONVOLUTIONAL_MODELS.items()},
}
TEXT_MODELS: dict[str, Callable[[], Any]] = {
    "bert": _bert,
    "minilm": lambda: _bert(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536),
    "gpt2": _gpt2,
}


class Module(torch.nn.Module):
    """Takes fp16 images in NCHW order or int64 tokens, and gives fp16, at whatever precision it computes."""

    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.is_text = name in TEXT_MODELS
        self.inner = (IMAGE_MODELS | TEXT_MODELS)[name]()
        self.requires_grad_(False).eval()
        # Fresh biases and norms are all zeros or ones, which a compiler could drop. Trained ones are not.
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.02 * torch.randn_like(tensor)
        self.half().float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_text:
            return self.inner(input_ids=x)[0].half()
        return self.inner(x.to(next(self.parameters()).dtype)).half()


def make_input(name: str, batch: int, tokens: int, seed: int = 1) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    if name in TEXT_MODELS:
        return torch.randint(0, 30000, (batch, tokens), generator=generator)
    return torch.randn(batch, 3, 224, 224, generator=generator).half()


def export(name: str, path: Path, exporter: str) -> None:
    """Writes the module with float32 weights, and with the dimensions `batch` and, for text, `tokens`."""
    axes = {0: "batch", 1: "tokens"} if name in TEXT_MODELS else {0: "batch"}
    options: dict[str, Any] = {"dynamo": True, "dynamic_shapes": (axes,), "verbose": False}
    if exporter == "legacy":
        options = {"dynamo": False, "dynamic_axes": {"x": axes, "y": axes}}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Module(name), (make_input(name, 2, 16),), path, input_names=["x"], output_names=["y"], **options
        )
