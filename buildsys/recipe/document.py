"""A recipe's YAML as a tree that remembers where everything stood.

Every scalar stays text until the schema says what it is, so `off`, `"64"` and `1e3` mean what their writer meant.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from buildsys.errors import BuildError

LARGEST_FILE = 256 * 1024
DEEPEST_NESTING = 16
MOST_VALUES = 50_000  # after aliases are expanded

_WRONG_ENCODING = "this is neither UTF-8, nor UTF-16 with a byte-order mark; save it as UTF-8"
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Place:
    file: Path
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def error(self, message: str) -> BuildError:
        return BuildError(f"{self}: {message}")


@dataclass(frozen=True)
class Entry:
    value: str | list[Entry] | dict[str, Entry] | None
    place: Place
    key_place: Place  # of the key whose value this is


def read_document(path: Path) -> Entry:
    text = _read_text(path)
    try:
        _check_nesting(text, path)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except yaml.reader.ReaderError as error:
        # UTF-32, and UTF-16 with no mark, often decode as something else, with NULs between the letters.
        message = _WRONG_ENCODING if "\0" in text else "this is not text; is it really a recipe?"
        raise _place_of(text, error.position, path).error(message) from None
    if root is None:
        raise Place(path).error("the recipe is empty; the smallest one is `model: net.onnx`")
    return _Converter(path).convert(root, Place(path), 0)


class _Decoder(yaml.reader.Reader):
    """PyYAML's own decoding, which picks UTF-8 or UTF-16 by the byte-order mark."""

    def check_printable(self, data: str) -> None:
        """Left to the parser, since an error needs the whole text to find its line."""

    def text(self) -> str:
        return str(self.buffer).removeprefix("\ufeff").removesuffix("\0")  # The reader marks the end with a NUL.


def _read_text(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        raise BuildError(f"{path} is a model, not a recipe; `buildsys init` writes a recipe for it")
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except FileNotFoundError:
        raise BuildError(f"the recipe {path} does not exist") from None
    except OSError as error:
        raise BuildError(f"cannot read the recipe {path}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise BuildError(f"{path}: a recipe may have at most {LARGEST_FILE // 1024} KiB")
    try:
        text = _Decoder(content).text()
    except yaml.reader.ReaderError as error:
        before = _Decoder(content[: error.position]).text()
        raise _place_of(before, len(before), path).error(_WRONG_ENCODING) from None
    if stray := re.search(r"^[ -]*(?:[\w.]+:)?(\u00a0)", text, flags=re.MULTILINE):
        raise _place_of(text, stray.start(1), path).error("this is a no-break space; replace it with a plain one")
    # YAML forbids even the tabs that nobody can see.
    return "\n".join(line.rstrip(" \t\r") for line in text.split("\n"))


def _place_of(text: str, offset: int, path: Path) -> Place:
    return Place(path, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def _check_nesting(text: str, path: Path) -> None:
    """On the event stream, because composing recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST_NESTING:
            offset = event.start_mark.index if event.start_mark else 0
            raise _place_of(text, offset, path).error(f"nested more than {DEEPEST_NESTING} deep")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> BuildError:
    mark = error.problem_mark or error.context_mark
    offset = mark.index if mark else 0
    message = ", ".join(filter(None, (error.context, error.problem)))
    if text[offset : offset + 1] == "\t":
        message = "YAML does not allow a tab here; use spaces"
    elif "alias" in message:
        message += '; a pattern that starts with * needs quotes: "*..."'
    elif "escape" in message:
        message += "; write a path with / or in single quotes"
    return _place_of(text, offset, path).error(message)


class _Converter:
    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0

    def place(self, node: yaml.Node) -> Place:
        return Place(self.path, node.start_mark.line + 1, node.start_mark.column + 1)

    def convert(self, node: yaml.Node, key_place: Place, depth: int) -> Entry:
        place = self.place(node)
        self.count += 1
        if self.count > MOST_VALUES or depth > DEEPEST_NESTING:
            raise place.error(f"aliases expand to more than {MOST_VALUES} values or {DEEPEST_NESTING} levels")
        if not node.tag.startswith("tag:yaml.org,2002:") or ":python/" in node.tag:
            raise place.error(f"the tag {node.tag} means nothing in a recipe")
        if isinstance(node, yaml.ScalarNode):
            return Entry(None if node.style is None and node.value in _NULLS else node.value, place, key_place)
        if isinstance(node, yaml.SequenceNode):
            return Entry([self.convert(item, self.place(item), depth + 1) for item in node.value], place, key_place)
        own: dict[str, Entry] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.place(key).error("a key must be plain text")
            if key.value in own:
                line = own[key.value].key_place.line
                raise self.place(key).error(f"duplicate key {key.value!r}; keep either this or the one on line {line}")
            own[key.value] = self.convert(value, self.place(key), depth + 1)
        return Entry(_with_merged(own), place, key_place)


def _with_merged(own: dict[str, Entry]) -> dict[str, Entry]:
    """Applies YAML's `<<` key."""
    merge = own.pop("<<", None)
    for source in [] if merge is None else merge.value if isinstance(merge.value, list) else [merge]:
        if not isinstance(source.value, dict):
            raise source.place.error("`<<` takes a mapping or a list of mappings")
        own = source.value | own
    return own
