"""Shows what a long step is doing, when standard error is a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call each time one of `total` parts is done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    count = " {task.completed}/{task.total}" if total else ""
    columns = (TextColumn("{task.description}" + count, markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(description, total=total)
        yield lambda: progress.advance(task)
