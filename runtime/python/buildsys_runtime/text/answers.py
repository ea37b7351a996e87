"""Turns one request's tokens into text, which never splits a character and ends before a stop string."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from buildsys_runtime.library import Error, Status

if TYPE_CHECKING:
    from buildsys_runtime.engine import Event
    from buildsys_runtime.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8


class Piece(NamedTuple):
    text: str  # It may be empty, or hold what earlier tokens began.
    event: Event
    finish_reason: str | None
    offset: int  # where the token starts in the answer's text, in characters


class Answer:
    def __init__(
        self, tokenizer: Tokenizer | None, context: Sequence[int], stops: Sequence[str], cancel: Callable[[], None]
    ) -> None:
        """`context` is what the answer continues. Without it, SentencePiece drops the first word's space."""
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cancel, self._tokenizer, self._stops = cancel, tokenizer, stops
        self._stream = tokenizer.stream(_last_characters(tokenizer, context)) if tokenizer else None
        self._undecoded: list[int] = []
        self._held = ""  # It may be the start of a stop string.
        self._length = 0  # of all that was decoded

    def take(self, event: Event) -> Piece:
        """Call it with each event in turn, until there is a `finish_reason`."""
        if event.token is None:
            self.finish_reason = event.finish
            # The request was checked when it came, so a value that the model cannot compute is not the caller's fault.
            status = Status.DEVICE_ERROR if event.status == Status.DEVICE_ERROR else Status.SYSTEM_ERROR
            raise Error(event.message or "the generation was cancelled", status)
        self.tokens.append(event.token)
        new = self._decode([] if event.finish == "stop" else [event.token], bool(event.finish))
        # What earlier tokens began and this one does not complete comes out before it, as U+FFFD.
        offset = self._length + len(new[:-1]) - len(new[:-1].lstrip("\ufffd"))
        text, self._length = self._held + new, self._length + len(new)
        self.finish_reason, end = event.finish, len(text)
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.finish_reason, end = "stop", min(found)
            self.cancel()
        elif self._stops and not event.finish:
            end = next(at for at in range(end + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        self._held = text[end:]
        return Piece(text[:end], event, self.finish_reason, offset)

    def _decode(self, tokens: list[int], is_last: bool) -> str:
        if not self._stream or not self._tokenizer:
            return ""
        self._undecoded += tokens
        try:
            text = self._stream.step(tokens) if tokens else None
        except ValueError:
            # With byte fallback, one broken character spoils its whole run of bytes, also those that were sent.
            text, self._stream = self._tokenizer.decode(self._undecoded), self._tokenizer.stream(self._undecoded)
        if text is None:
            return self._tokenizer.decode(self._undecoded) if is_last else ""
        self._undecoded.clear()
        return text


def _last_characters(tokenizer: Tokenizer, tokens: Sequence[int]) -> Sequence[int]:
    """A few of the last tokens, cut where a character starts; or none, if they end within one."""
    ends = (tokens[-count:] for count in range(_CONTEXT_TOKENS, 0, -1))
    return next((each for each in ends if not tokenizer.decode(each).endswith("\ufffd")), [])
