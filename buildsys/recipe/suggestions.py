"""The "did you mean" of error messages."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def suggest(word: str, choices: Iterable[str]) -> str:
    """A clause to append to a message, or nothing if no choice is near."""
    by_folded = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower()[:200], by_folded, n=1)
    return f"; did you mean {by_folded[close[0]]!r}?" if close else ""
