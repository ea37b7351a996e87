"""The kinds of value in a recipe. Each reads an entry and describes itself as JSON Schema, so the two cannot drift."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from buildsys.errors import BuildError
from buildsys.ir.symbolic import LARGEST_DIMENSION
from buildsys.recipe.document import Entry, Place
from buildsys.recipe.suggestions import suggest


class Kind(Protocol):
    def read(self, entry: Entry, name: str) -> Any:
        """`name` is the path of keys that leads to the entry, for messages."""

    def json_schema(self) -> dict[str, Any]: ...


def mismatch(entry: Entry, name: str, expected: str) -> BuildError:
    shapes = {type(None): "empty", list: "a list", dict: "a mapping"}
    found = shapes.get(type(entry.value)) or repr(str(entry.value)[:80])
    return entry.place.error(f"{name or 'a recipe'} must be {expected}, but is {found}")


def _text(entry: Entry, name: str, expected: str) -> str:
    if not isinstance(entry.value, str) or not entry.value.strip() or "\0" in entry.value:
        raise mismatch(entry, name, expected)
    return entry.value


@dataclass(frozen=True)
class Text:
    pattern: str = ""
    expected: str = "text"

    def read(self, entry: Entry, name: str) -> str:
        text = _text(entry, name, self.expected)
        if not re.search(self.pattern, text):
            raise mismatch(entry, name, self.expected)
        return text

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "pattern": self.pattern} if self.pattern else {"type": ["string", "integer"]}


class FilePath:
    """Relative to the file in which it stands."""

    def read(self, entry: Entry, name: str) -> Path:
        text = _text(entry, name, "a path")
        if "://" in text:
            raise entry.place.error(
                f"{name} must be a path, not a URL; for a hub's model write {{hub: ..., file: ...}}"
            )
        as_typed, with_slashes = (
            entry.place.file.parent / os.path.expanduser(each) for each in (text, text.strip().replace("\\", "/"))
        )
        return as_typed if os.path.exists(as_typed) else with_slashes

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string"}


@dataclass(frozen=True)
class Integer:
    lowest: int = 1
    highest: int = LARGEST_DIMENSION

    def read(self, entry: Entry, name: str) -> int:
        expected = f"a whole number from {self.lowest} to {self.highest}"
        # 1.000 may be a thousand, so only one or two zeros may follow a point.
        digits = re.fullmatch(r"\+?(\d[\d_]{0,20})(\.00?)?", _text(entry, name, expected).strip())
        number = int(digits[1].replace("_", "")) if digits else -1
        if not self.lowest <= number <= self.highest:
            raise mismatch(entry, name, expected)
        return number

    def json_schema(self) -> dict[str, Any]:
        return {"type": "integer", "minimum": self.lowest, "maximum": self.highest}


class Bytes:
    """A count, with a unit if one likes. Each unit is 1024 of the one before, however it is spelled."""

    def read(self, entry: Entry, name: str) -> int:
        expected = "a size such as 64MiB, up to 1024GiB"
        parts = re.fullmatch(
            r"(\d[\d_]{0,15}(?:\.\d{1,2})?) *(?:([kmg])i?)?b?", _text(entry, name, expected).strip().lower()
        )
        count = int(float(parts[1].replace("_", "")) * 1024 ** " kmg".index(parts[2] or " ")) if parts else -1
        if not 0 <= count <= 1 << 40:
            raise mismatch(entry, name, expected)
        return count

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["integer", "string"]}


class Fraction:
    def read(self, entry: Entry, name: str) -> float:
        expected = "a number from 0 to 1"
        text = _text(entry, name, expected).strip()
        if not re.fullmatch(r"0?\.\d{1,20}|0|1(\.0*)?", text):
            raise mismatch(entry, name, expected)
        return float(text)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "number", "minimum": 0, "maximum": 1}


class Extent:
    """A fixed extent, or the name of a dimension."""

    def read(self, entry: Entry, name: str) -> int | str:
        text = _text(entry, name, "a number or a dimension's name").strip()
        if text == "-1":
            raise entry.place.error(f"{name}: give a dynamic axis a name, such as `batch`, in place of -1")
        return Integer(0).read(entry, name) if re.fullmatch(r"[-+]?[\d_.,]+", text) else text

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["integer", "string"]}


@dataclass(frozen=True)
class Choice:
    """Letter case and punctuation do not count."""

    values: Mapping[str, Any]
    synonyms: Mapping[str, str] = field(default_factory=dict)
    advice: Mapping[str, str] = field(default_factory=dict)  # for a word that belongs elsewhere

    def read(self, entry: Entry, name: str) -> Any:
        expected = f"one of {', '.join(self.values)}"
        text = _text(entry, name, expected)
        spellings = {
            _folded(word): self.synonyms.get(word, word) for word in (*self.values, *self.synonyms, *self.advice)
        }
        word = spellings.get(_folded(text))
        if word is None:
            raise BuildError(f"{mismatch(entry, name, expected)}{suggest(text, self.values)}")
        if word in self.advice:
            raise BuildError(f"{mismatch(entry, name, expected)}; {self.advice[word]}")
        return self.values[word]

    def json_schema(self) -> dict[str, Any]:
        # YAML 1.1 parsers, which some editors use, read a bare `off` as false.
        return {"enum": [*self.values, *([False] if "off" in self.values else [])]}


class Boolean:
    _WORDS = Choice(
        {"true": True, "false": False},
        dict.fromkeys(("yes", "y", "on", "1"), "true") | dict.fromkeys(("no", "n", "off", "0"), "false"),
    )

    def read(self, entry: Entry, name: str) -> bool:
        return bool(self._WORDS.read(entry, name))

    def json_schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


@dataclass(frozen=True)
class ListOf:
    """Without a `length`, one item may stand for a list of one."""

    item: Kind
    length: int | None = None

    def read(self, entry: Entry, name: str) -> tuple[Any, ...]:
        items = entry.value if isinstance(entry.value, list) else [entry]
        if self.length not in (None, len(items)):
            raise entry.place.error(f"{name} must be a list of {self.length} values")
        return tuple(self.item.read(item, name) for item in items)

    def json_schema(self) -> dict[str, Any]:
        array = {"type": "array", "items": self.item.json_schema()}
        if self.length is None:
            return {"anyOf": [array, self.item.json_schema()]}
        return array | {"minItems": self.length, "maxItems": self.length}


@dataclass(frozen=True)
class MappingOf:
    """Its keys are the model's names."""

    item: Kind

    def read(self, entry: Entry, name: str) -> dict[str, Any]:
        if not isinstance(entry.value, dict):
            raise mismatch(entry, name, "a mapping")
        return {key: self.item.read(item, f"{name}.{key}") for key, item in entry.value.items()}

    def json_schema(self) -> dict[str, Any]:
        return {"type": "object", "additionalProperties": self.item.json_schema()}


@dataclass(frozen=True)
class Key:
    kind: Kind
    description: str
    required: bool = False


@dataclass(frozen=True)
class Record:
    """Fixed keys. One with no value counts as absent. `refused` says why a key that might be expected is not taken."""

    keys: Mapping[str, Key]
    refused: Mapping[str, str] = field(default_factory=dict)

    def read(self, entry: Entry, name: str) -> dict[str, Any]:
        if not isinstance(entry.value, dict):
            raise mismatch(entry, name, f"a mapping with keys such as {', '.join(list(self.keys)[:3])}")
        fields = {}
        for key, item in entry.value.items():
            if key in self.refused:
                raise item.key_place.error(f"{key} {self.refused[key]}")
            if key not in self.keys:
                hint = suggest(key, self.keys) or f"; the keys are {', '.join(self.keys)}"
                hint = "; put a space after the colon" if key.partition(":")[0] in self.keys else hint
                raise item.key_place.error(f"unknown key {key!r}{f' in {name}' if name else ''}{hint}")
            if item.value is not None:
                fields[key] = self.keys[key].kind.read(item, f"{name}.{key}" if name else key)
        for key, about in self.keys.items():
            if about.required and key not in fields:
                raise entry.place.error(f"{name or 'the recipe'} needs the key {key!r}")
        return fields

    def json_schema(self) -> dict[str, Any]:
        properties = {
            name: {"description": key.description} | key.kind.json_schema() for name, key in self.keys.items()
        }
        required = [name for name, key in self.keys.items() if key.required]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


@dataclass(frozen=True)
class Either:
    """A short form, which is a scalar, or a long one, which is a list or a mapping."""

    short: Kind
    long: Kind

    def read(self, entry: Entry, name: str) -> Any:
        return (self.long if isinstance(entry.value, list | dict) else self.short).read(entry, name)

    def json_schema(self) -> dict[str, Any]:
        return {"anyOf": [self.short.json_schema(), self.long.json_schema()]}


@dataclass(frozen=True)
class Then:
    """Turns what `kind` reads into an option, with the checks that span several values."""

    kind: Kind
    make: Callable[[Any, Place], Any]

    def read(self, entry: Entry, name: str) -> Any:
        return self.make(self.kind.read(entry, name), entry.place)

    def json_schema(self) -> dict[str, Any]:
        return self.kind.json_schema()


def _folded(word: str) -> str:
    return re.sub(r"[\s_:-]", "", word).lower()
