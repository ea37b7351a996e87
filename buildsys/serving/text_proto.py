"""Finds the fields of a protobuf text file, so that some can be rewritten and the rest kept to the byte."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|\S""")
_CLOSING = {"{": "}", "[": "]", "<": ">"}


@dataclass(frozen=True)
class Field:
    name: str
    start: int
    end: int  # past its separator, if it has one
    scalar: str  # without quotes; empty unless it holds one value
    messages: tuple[tuple[Field, ...], ...]


def parse(text: str) -> tuple[Field, ...]:
    """Raises `ValueError`, naming the line."""
    return tuple(_Parser(text).fields(""))


def scalar(fields: tuple[Field, ...], name: str) -> str | None:
    return next((field.scalar for field in fields if field.name == name), None)


def messages(fields: tuple[Field, ...], name: str) -> list[tuple[Field, ...]]:
    """The messages of a repeated field, whether it is written as a list or once for each."""
    return [message for field in fields if field.name == name for message in field.messages]


def quote(text: str) -> str:
    plain = {*range(32, 127)} - {*b'"\\'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'


def one_line(text: str) -> str:
    """The same fields, without comments and line breaks."""
    return _TOKEN.sub(lambda token: "" if token[0].startswith("#") else token[0], text).replace("\n", " ")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        self.tokens = [token for token in _TOKEN.finditer(text) if not token[0].startswith("#")]

    def fields(self, closing: str) -> Iterator[Field]:
        while self._peek() != closing:
            if not self._peek().isidentifier():
                raise self._expected(f"a field's name or {closing}" if closing else "a field's name")
            name = self.tokens[self.position]
            self.position += 1
            self._skip(":")
            found: list[tuple[Field, ...]] = []
            value = self._value(found)
            self._skip(",", ";")
            yield Field(name[0], name.start(), self.tokens[self.position - 1].end(), value, tuple(found))
        self.position += 1

    def _value(self, found: list[tuple[Field, ...]]) -> str:
        first = self._peek()
        if self._skip("["):
            while not self._skip("]"):
                self._value(found)
                self._skip(",")
            return ""
        if self._skip("{", "<"):
            found.append(tuple(self.fields(_CLOSING[first])))
            return ""
        if re.match(r"[\w.+-]", first):
            self.position += 1
            return first
        if not _is_string(first):
            raise self._expected("a value")
        data = b""
        while _is_string(self._peek()):
            # The escapes are those of Python's bytes, once each character beyond ASCII is one too.
            literal = self._peek().encode(errors="surrogateescape").decode("ascii", "backslashreplace")
            try:
                data += ast.literal_eval("b" + literal)
            except SyntaxError:
                raise self._expected("a string with valid escapes") from None
            self.position += 1
        return data.decode(errors="replace")

    def _peek(self) -> str:
        return self.tokens[self.position][0] if self.position < len(self.tokens) else ""

    def _skip(self, *tokens: str) -> bool:
        found = self._peek() in tokens
        self.position += found
        return found

    def _expected(self, what: str) -> ValueError:
        place = self.tokens[self.position].start() if self._peek() else len(self.text.rstrip())
        line = self.text.count("\n", 0, place) + 1
        return ValueError(f"line {line}: expected {what}")


def _is_string(token: str) -> bool:
    return len(token) > 1 and token[0] in "\"'"
