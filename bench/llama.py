"""One decoding step of a model shaped like Llama-3.2-1B, with seeded random weights, spelled as transformers does."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

WIDTH, HIDDEN, HEADS, CACHED_HEADS, HEAD_WIDTH = 2048, 8192, 32, 8, 64
LAYERS, VOCABULARY = 16, 128256

# Given a layer's number and its query, new key and new value, updates the cache and attends to it.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + 0.02 * torch.randn(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = Norm(), Norm()
        self.query, self.key, self.value, self.output = (
            nn.Linear(WIDTH, heads * HEAD_WIDTH, bias=False) for heads in (HEADS, CACHED_HEADS, CACHED_HEADS, HEADS)
        )
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor, cosine: Tensor, sine: Tensor, number: int, attend: Attend) -> Tensor:
        normal = self.first_norm(x)
        projections = (self.query, self.key, self.value)
        query, key, value = (each(normal).view(1, 1, -1, HEAD_WIDTH).transpose(1, 2) for each in projections)
        query, key = (each * cosine + _turned(each) * sine for each in (query, key))
        x = x + self.output(attend(number, query, key, value).transpose(1, 2).reshape(1, 1, WIDTH))
        normal = self.second_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    """Called as a module, it returns the logits and each tensor of the cache with one more token."""

    def __init__(self, layers: int = LAYERS, vocabulary: int = VOCABULARY) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = nn.Embedding(vocabulary, WIDTH), Norm()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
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

        def attend(number: int, query: Tensor, *new: Tensor) -> Tensor:
            present.extend(torch.cat((past[2 * number + part], new[part]), dim=2) for part in range(2))
            shared = (each[:, :, None].expand(-1, -1, HEADS // CACHED_HEADS, -1, -1) for each in present[-2:])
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
        past = [torch.randn(1, CACHED_HEADS, cached, HEAD_WIDTH).half() for _ in range(2 * len(module.layers))]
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
