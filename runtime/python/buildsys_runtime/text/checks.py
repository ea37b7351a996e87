"""What callers give as text or token ids."""

from __future__ import annotations

import operator
from typing import Any

from buildsys_runtime.library import Error, Status

# A longer text is refused before it is tokenised, which would take seconds.
MOST_CHARACTERS = 1 << 22


def bad_input(message: str) -> Error:
    return Error(message, Status.INVALID_INPUT)


def checked_text(text: object, what: str, *, truncate: bool = False) -> str:
    if not isinstance(text, str):
        raise bad_input(f"{what} must be a string, not {type(text).__name__}")
    if len(text) > MOST_CHARACTERS and not truncate:
        raise bad_input(f"{what} has {len(text)} characters, and the limit is {MOST_CHARACTERS}")
    text = text[:MOST_CHARACTERS]
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise bad_input(f"{what} is not valid Unicode at character {error.start}") from None
    return text


def checked_ids(ids: Any, what: str) -> list[int]:
    try:
        numbers = list(map(operator.index, ids))
    except TypeError:
        raise bad_input(f"{what} must be a string or a list of token ids") from None
    if outside := [number for number in numbers if not 0 <= number < 2**31]:
        raise bad_input(f"{what} holds {outside[0]}, which is no token id")
    return numbers
