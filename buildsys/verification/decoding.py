"""Checks a bundle that generates: the reference reads the same tokens, and must give them the same probabilities."""

from __future__ import annotations

import queue
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import buildsys_runtime
import numpy as np
from buildsys_runtime.engine import MOST_LOGPROBS, Engine, Event

from buildsys.errors import BuildError, CheckFailed
from buildsys.frontend.decoders import BRANCH, CACHE_POSITION, ENCODED, ENCODED_MASK, Ports, import_decoder, time_axis
from buildsys.frontend.element_types import storage_of
from buildsys.frontend.model_reader import read_model
from buildsys.frontend.reference import Reference
from buildsys.frontend.signature import declared_inputs
from buildsys.ir.operations import Array
from buildsys.ir.symbolic import Shape
from buildsys.recipe.options import Interface

# One token; a few; and enough to span blocks of the cache and a GPU's segments.
_PROMPTS, _NEW_TOKENS = (1, 7, 70), 4


@dataclass(frozen=True)
class Continuation:
    prompt: list[int]
    source: Array | None
    events: list[Event]

    @property
    def tokens(self) -> list[int]:
        return [each.token for each in self.events if each.token is not None]


def continue_prompts(model: buildsys_runtime.Model) -> list[Continuation]:
    """Random prompts, all at once, so that they share steps."""
    random, vocabulary = np.random.default_rng(0), int(model.inputs[0].shape[-3])
    with Engine(model, cache_tokens=4096) as engine:
        started = []
        for length in dict.fromkeys(min(each, engine.statistics().max_length - 1) for each in _PROMPTS):
            prompt, events = random.integers(0, vocabulary, length).tolist(), queue.SimpleQueue[Event]()
            source = None
            if engine.encoder:
                info = next(each for each in engine.encoder.inputs if "mask" not in each.name)
                shape = [extent if isinstance(extent, int) else length + 2 for extent in info.shape[1:]]
                is_tokens = np.dtype(info.dtype).kind == "i"
                source = (random.integers(0, vocabulary, shape) if is_tokens else random.normal(size=shape)).astype(
                    info.dtype
                )
            engine.submit(prompt, events.put, source=source, max_tokens=_NEW_TOKENS, top_logprobs=MOST_LOGPROBS)
            started.append((prompt, source, events))
        return [Continuation(prompt, source, list(_until_finished(events))) for prompt, source, events in started]


def _until_finished(events: queue.SimpleQueue[Event]) -> Iterator[Event]:
    while not (event := events.get()).finish:
        yield event
    if event.finish == "failed":
        raise CheckFailed(f"a prompt of random tokens failed: {event.message}")
    yield event


class ReferenceDecoder:
    """The original model, fed as its exporter meant: a whole prompt at once where it can be, then a token at a time."""

    def __init__(self, path: Path, interface: Interface, encoder: tuple[Path, Interface] | None) -> None:
        self.path, self.interface, self.ports = path, interface, Ports.of(path, interface)
        self.reference = Reference(path, replace(interface, task=None, outputs=(), state={}), keeps_caches=True)
        self.encoder = encoder and Reference(*encoder)
        self.encoder_inputs = declared_inputs(read_model(encoder[0]).graph, encoder[1]) if encoder else {}

    def logits(self, prompt: Sequence[int], answer: Sequence[int], source: Array | None = None) -> Iterator[Array]:
        """Those from which each token of `answer` was chosen."""
        ports, tokens = self.ports, [*prompt, *answer[:-1]]
        kept = {name: self._empty(name) for name in (*ports.own.values(), *ports.crossing.values())} | self._encoded(
            source
        )
        first = 1 if ports.inputs[ports.roles["ids"]].shape[1] == 1 else len(prompt)
        for start, end in zip((0, *range(first, len(tokens))), range(first, len(tokens) + 1), strict=True):
            given = {"ids": [tokens[start:end]], "mask": np.ones((1, end)), "positions": [range(start, end)]}
            given["token_types"] = np.zeros((1, end - start))
            fed = {name: given[role] for role, name in ports.roles.items()}
            fed |= {BRANCH: [start > 0], CACHE_POSITION: range(start, end), **kept}
            outputs = self.reference.run(
                {name: np.asarray(fed[name], storage_of(each.type).numpy) for name, each in ports.inputs.items()}
            )
            kept |= {
                past: outputs[present] for present, past in {**ports.own, **({} if start else ports.crossing)}.items()
            }
            if end >= len(prompt):
                yield outputs[ports.logits].reshape(-1, outputs[ports.logits].shape[-1])[-1].astype(np.float64)

    def _empty(self, name: str) -> Array:
        shape = self.ports.inputs[name].shape
        sizes = [each if isinstance(each, int) else 0 for each in shape]
        if sizes[1:].count(0) > 1:
            sizes = [each if isinstance(each, int) else 0 for each in self._imported_shapes[name]]
        sizes[0], sizes[time_axis(name, shape)] = 1, 0
        return np.zeros(sizes)

    @cached_property
    def _imported_shapes(self) -> dict[str, Shape]:
        """For a cache with an axis that only the recipe or the graph's operators give a size."""
        return {each.name: each.shape for each in import_decoder(self.path, self.interface).graph.inputs}

    def _encoded(self, source: Array | None) -> dict[str, Array]:
        if source is None:
            return {}
        if self.encoder is None:
            raise BuildError("the recipe has no entry point 'encoder'")
        mask = np.ones((1, source.shape[-1]))
        inputs = {
            name: np.asarray(mask if "mask" in name else source[None], storage_of(each.type).numpy)
            for name, each in self.encoder_inputs.items()
        }
        encoded = next(iter(self.encoder.run(inputs).values()))
        return {ENCODED: encoded, ENCODED_MASK: np.ones(encoded.shape[:2])}


def listed_logits(continuation: Continuation, rows: Iterable[Array]) -> tuple[Array, Array]:
    """The bundle's logits of the tokens that it listed, and those in `rows`; then the same for the largest logit.

    A log-probability is its logit less a constant, for which that of `rows` is taken.
    """
    actual, expected = [], []
    for event, logits in zip(continuation.events, rows, strict=True):
        total = np.logaddexp.reduce(logits)
        actual += [*(logprob + total for _, logprob in event.top), event.logprob + total]
        expected += [*(logits[token] for token, _ in event.top), logits.max()]
    return np.array(actual, np.float32), np.array(expected, np.float32)
