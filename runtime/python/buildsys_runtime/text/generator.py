"""Generates from text, token ids or chat messages, on the C library's engine."""

from __future__ import annotations

import numbers
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict

from buildsys_runtime.engine import MOST_LOGPROBS, Engine, Event
from buildsys_runtime.text.answers import Answer
from buildsys_runtime.text.checks import bad_input, checked_ids, checked_text

if TYPE_CHECKING:
    from buildsys_runtime.model import Limits, Model
    from buildsys_runtime.text.chat import ChatTemplate
    from buildsys_runtime.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Iterable[int] | Iterable[Mapping[str, Any]]

MOST_STOPS, LONGEST_STOP = 16, 256
# The kind of each number, and its range.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, 2**63 - 1),
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**31 - 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, -(2**63), 2**64 - 1),
    "top_logprobs": (int, 0, MOST_LOGPROBS),
}


class Sampling(TypedDict, total=False):
    """None is the default of each: greedy, up to an end token."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    top_logprobs: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    source: Any  # an encoder's input, such as audio features; the prompt is then the decoder's first tokens


class Generator:
    def __init__(self, model: Model, limits: Limits) -> None:
        self.tokenizer: Tokenizer | None = model.tokenizer
        self._settings = model.interface.get("text", {})
        self.engine = Engine(model, **limits)
        self.max_length: int = self.engine.statistics().max_length
        encoder = self.engine.encoder
        self._encodes_text = encoder is not None and all(
            "int" in each.dtype or "mask" in each.name for each in encoder.inputs
        )

    def encode(self, prompt: Prompt) -> tuple[list[int], bool]:
        """The prompt's ids, and whether the answer goes on from it, as opposed to starting a message."""
        if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise bad_input(f"a prompt is text, token ids or a list of messages, not {type(prompt).__name__}")
        if isinstance(prompt, str):
            return self._text_tokenizer().encode([checked_text(prompt, "the prompt")])[0].ids, not self._encodes_text
        items = list(prompt)
        if items and isinstance(items[0], Mapping):
            return self._template.encode(items), False
        return checked_ids(items, "the prompt"), not self._encodes_text

    def start(self, ids: list[int], continues: bool, on_event: Callable[[Event], None], sampling: Sampling) -> Answer:
        """`on_event` is called on the engine's thread, and should only hand the event on."""
        options = {name: value for name, value in sampling.items() if value is not None}
        ends = () if options.pop("ignore_eos", False) else self._settings.get("end_tokens", ())
        if stops := _checked_stops(options.pop("stop", ())):
            self._text_tokenizer()
        prompt: Any = ids
        source = options.pop("source", None)
        if source is None and self._encodes_text:
            if not ids:
                raise bad_input("the prompt has no tokens")
            # The encoder would find it only once the request has been accepted.
            if self.tokenizer and max(ids) >= self.tokenizer.size:
                raise bad_input(f"the token {max(ids)} is not among the tokenizer's {self.tokenizer.size}")
            prompt, source = self._settings.get("start_tokens"), ids
            if not prompt:
                raise bad_input(
                    "the model's config.json has no decoder_start_token_id: give it as the prompt, with `source`"
                )
        number = self.engine.submit(prompt, on_event, source=source, end_tokens=ends, **_checked_numbers(options))
        return Answer(self.tokenizer, ids if continues else [], stops, partial(self.engine.cancel, number))

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise bad_input("the bundle has no tokenizer, so it takes only token ids")
        return self.tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        from buildsys_runtime.text.chat import ChatTemplate

        if not self._settings.get("chat_template"):
            raise bad_input("the model has no chat template, so it takes a prompt but no messages")
        return ChatTemplate(self._settings["chat_template"], self._settings["special_tokens"], self._text_tokenizer())


class Generation:
    """Yields the pieces of an answer's text. Closing it, or dropping it, cancels the rest."""

    def __init__(self, generator: Generator, prompt: Prompt, sampling: Sampling) -> None:
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._generator = generator
        if isinstance(prompt, str) and sampling.get("source") is not None:  # The tokenizer would add an end token.
            raise bad_input("with a source, the prompt must be token ids, which `tokenizer.encode_template` gives")
        self.prompt_tokens, continues = generator.encode(prompt)
        self._answer = generator.start(self.prompt_tokens, continues, self._events.put, sampling)
        self._cancel = weakref.finalize(self, self._answer.cancel)
        self._cancel.atexit = False
        self.tokens = self._answer.tokens
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []

    @property
    def finish_reason(self) -> str | None:
        return self._answer.finish_reason

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self.finish_reason is None:
            piece = self._answer.take(self._events.get())
            self.logprobs.append(piece.event.logprob)
            self.top_logprobs.append(dict(piece.event.top))
            if piece.text or not self._generator.tokenizer:
                return piece.text
        raise StopIteration

    def close(self) -> None:
        self._cancel()
        self._answer.finish_reason = self.finish_reason or "cancelled"


def _checked_stops(stop: object) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    texts = [checked_text(each, "a stop string") for each in stops[: MOST_STOPS + 1]]
    if len(texts) > MOST_STOPS or any(len(each) > LONGEST_STOP for each in texts):
        raise bad_input(f"stop takes at most {MOST_STOPS} strings of {LONGEST_STOP} characters")
    return [each for each in texts if each]


def _checked_numbers(options: Mapping[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {"seed": secrets.randbits(64)}
    for name, value in options.items():
        if name not in _RANGES:
            raise bad_input(f"there is no option {name!r}; there are {', '.join(Sampling.__annotations__)}")
        kind, low, high = _RANGES[name]
        if not isinstance(value, numbers.Integral if kind is int else numbers.Real) or not low <= kind(value) <= high:
            raise bad_input(f"{name} is {value!r}, but must be a {'whole ' * (kind is int)}number from {low} to {high}")
        checked[name] = kind(value)
    return checked | {"top_k": max(0, checked.get("top_k", 0))}  # For no limit, vLLM's clients send -1.
