"""A bundle's tokenizer, used so that no text of a user's becomes a special token."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property
from secrets import token_hex
from typing import TypeAlias

from buildsys_runtime.library import Error, Status

try:
    import tokenizers
except ImportError as error:
    raise Error(f"text needs `pip install 'buildsys-runtime[text]'` ({error})", Status.UNAVAILABLE) from error

Input: TypeAlias = str | tuple[str, str]

_BREAK = "\ud800"  # No valid text holds a surrogate.
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, source: bytes) -> None:
        self._whole = self._plain = _compile(source.decode())
        self._special = {token.content: number for number, token in self._whole.added_tokens.items() if token.special}
        # SentencePiece's vocabularies list the special tokens as pieces too, which plain text would match.
        spelled = self._whole.encode_batch([*self._special], add_special_tokens=False, encode_special_tokens=True)
        if any(number in each.ids for number, each in zip(self._special.values(), spelled, strict=True)):
            self._plain = _compile(_without_pieces(source, set(self._special)))

    def encode(self, inputs: Sequence[Input], most_tokens: int | None = None) -> list[tokenizers.Encoding]:
        """With the start and end tokens that the model expects. It truncates to `most_tokens`."""
        truncation = tokenizers.Truncation(most_tokens) if most_tokens else None
        return self._plain.encode_batch(inputs, encode_special_tokens=True, truncation=truncation)

    def escape(self, text: str) -> str:
        """For a user's text that goes into a template. Its end could begin a token that the next text completes."""
        escaped = self._pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)
        kept = escaped.rstrip()
        is_open = any(kept[-length:] in self._beginnings for length in range(1, self._longest))
        return kept + _BREAK + escaped[len(kept) :] if is_open else escaped

    def encode_template(self, rendered: str) -> list[int]:
        """Only what was not escaped can be a special token."""
        parts = self._pattern.split(rendered)
        meant = [self._special[token] for token in parts[1::2]]
        ids = self._whole.encode(rendered.replace(_BREAK, ""), add_special_tokens=False).ids
        if [number for number in ids if number in self._special_ids] == meant:
            return ids  # as transformers has it, also where a special token takes the spaces beside it
        texts = [text.replace(_BREAK, "") for text in parts[::2]]
        between = self._plain.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return between[0].ids + [n for token, each in zip(meant, between[1:], strict=True) for n in (token, *each.ids)]

    def decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        return self._whole.decode(ids, skip_special_tokens=not with_special)

    def bytes_of(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character."""
        alone, piece = self.decode([token], with_special=True), self._whole.id_to_token(token) or ""
        if "\ufffd" in alone and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if "\ufffd" in alone and _BYTES.keys() >= set(piece):
            return bytes(_BYTES[character] for character in piece)
        # SentencePiece drops the space of a text's first token.
        return self.decode([token, token], with_special=True)[len(alone) :].encode()

    def stream(self, context: Sequence[int]) -> tokenizers.DecodeStream:
        return self._whole.decode_stream(context, skip_special_tokens=True)

    @cached_property
    def size(self) -> int:
        return max(self._whole.get_vocab().values()) + 1

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _special_ids(self) -> set[int]:
        return set(self._special.values())

    @cached_property
    def _beginnings(self) -> set[str]:
        return {token[:length] for token in self._special for length in range(1, len(token))}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._special), default=0)


def _compile(source: str) -> tokenizers.CompiledTokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    except ValueError as error:
        raise Error(f"the bundle's tokenizer cannot be read: {error}", Status.INVALID_BUNDLE) from None


def _without_pieces(source: bytes, special: set[str]) -> str:
    """The pieces keep their ids, under names that no text holds."""
    spec, secret = json.loads(source), token_hex(16)
    model = spec["model"]
    names = {token: secret + token for token in special}
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    for token in spec["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    return json.dumps(spec)
