"""One decoding step of a model of the Llama family, with seeded random weights, spelled as transformers does."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

HEAD_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    cached_heads: int
    layers: int
    vocabulary: int

    @property
    def heads(self) -> int:
        return self.width // HEAD_WIDTH


SHAPES = {
    "llama-3.2-1b": Shape(2048, 8192, 8, 16, 128256),
    "tinyllama-1.1b": Shape(2048, 5632, 4, 22, 32000),
    "smollm2-360m": Shape(960, 2560, 5, 32, 49152),
    "smollm2-135m": Shape(576, 1536, 3, 30, 49152),
}

# Given a layer's number and its query, new key and new value, updates the cache and attends to it.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + 0.02 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, heads = shape.width, (shape.heads, shape.cached_heads, shape.cached_heads, shape.heads)
        self.first_norm, self.second_norm = Norm(width), Norm(width)
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, each * HEAD_WIDTH, bias=False) for each in heads
        )
        self.gate, self.up = (nn.Linear(width, shape.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.hidden, width, bias=False)

    def forward(self, x: Tensor, cosine: Tensor, sine: Tensor, number: int, attend: Attend) -> Tensor:
        normal = self.first_norm(x)
        projections = (self.query, self.key, self.value)
        query, key, value = (each(normal).view(1, 1, -1, HEAD_WIDTH).transpose(1, 2) for each in projections)
        query, key = (each * cosine + _turned(each) * sine for each in (query, key))
        x = x + self.output(attend(number, query, key, value).transpose(1, 2).reshape(1, 1, -1))
        normal = self.second_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    """Called as a module, it returns the logits and each tensor of the cache with one more token."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.shape = shape
        self.embedding, self.norm = nn.Embedding(shape.vocabulary, shape.width), Norm(shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.requires_grad_(False).eval().half()
        self.frequencies = nn.Buffer(500000.0 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
        self.embedding.weight *= 0.02

    def logits(self, token: Tensor, position: Tensor, attend: Attend) -> Tensor:
        x, angles = self.embedding(token), position.float() * torch.cat((self.frequencies, self.frequencies))
        cosine, sine = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for number, layer in enumerate(self.layers):
            x = layer(x, cosine, sine, number, attend)
        return nn.functional.linear(self.norm(x), self.embedding.weight)

    def forward(self, token: Tensor, position: Tensor, past: list[Tensor]) -> tuple[Tensor, ...]:
        present: list[Tensor] = []
        sharers = self.shape.heads // self.shape.cached_heads

        def attend(number: int, query: Tensor, *new: Tensor) -> Tensor:
            present.extend(torch.cat((past[2 * number + part], new[part]), dim=2) for part in range(2))
            shared = (each[:, :, None].expand(-1, -1, sharers, -1, -1) for each in present[-2:])
            return nn.functional.scaled_dot_product_attention(query, *(each.flatten(1, 2) for each in shared))

        return self.logits(token, position, attend), *present

    def with_static_cache(self, token: Tensor, position: Tensor, cache: list[Tensor]) -> Tensor:
        """Writes the new token into a cache of fixed length, and masks what lies after it."""
        visible = (torch.arange(cache[0].shape[2], device=position.device) <= position).view(1, 1, 1, -1)

        def attend(number: int, query: Tensor, *new: Tensor) -> Tensor:
            keys, values = (cache[2 * number + part].index_copy_(2, position, new[part]) for part in range(2))
            return nn.functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)

        return self.logits(token, position, attend)


def _turned(x: Tensor) -> Tensor:
    return torch.cat((-x[..., HEAD_WIDTH // 2 :], x[..., : HEAD_WIDTH // 2]), dim=-1)


def make_inputs(module: Llama, cached: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    with module.frequencies.device:
        past = [
            torch.randn(1, module.shape.cached_heads, cached, HEAD_WIDTH).half() for _ in range(2 * len(module.layers))
        ]
        return torch.tensor([[1]]), torch.tensor([cached]), past


def export(module: Llama, path: Path) -> None:
    """Inputs `token`, `position` and `past.N`, with the dimension `cached`; outputs `logits` and `present.N`."""
    numbers = range(2 * len(module.layers))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            make_inputs(module, 16),
            path,
            input_names=["token", "position", *(f"past.{number}" for number in numbers)],
            output_names=["logits", *(f"present.{number}" for number in numbers)],
            dynamic_shapes=(None, None, [{2: "cached"} for _ in numbers]),
            dynamo=True,
            verbose=False,
        )
