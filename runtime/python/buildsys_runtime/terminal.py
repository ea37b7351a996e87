"""Plain text for the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

import click


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def printable(text: object) -> str:
    """A name from a model may hold control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def echo_table(rows: Iterable[Sequence[object]], indent: int = 0) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo(
            " " * indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def echo_json(value: object, indent: int | None = 2) -> None:
    """JSON has no infinity and no NaN, so they become null."""
    click.echo(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent))
