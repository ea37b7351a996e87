"""Notices that a bundle has been rebuilt in place."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from buildsys_runtime.terminal import printable

_log = logging.getLogger("buildsys")


class Watcher:
    """Make it before the bundle is first read, so that no change is missed."""

    def __init__(self, name: str, mark: Callable[[], Hashable], seconds: float = 0.2) -> None:
        """`mark` changes with the bundle, and is false while there is none."""
        self._name, self._mark, self._seconds, self._handled = name, mark, seconds, mark()

    @contextmanager
    def calling(self, take_up: Callable[[], str | None]) -> Iterator[None]:
        """`take_up` returns the hash of what it now serves, if that changed. It raises to keep the old bundle."""
        stopped = threading.Event()
        thread = threading.Thread(target=self._watch, args=(take_up, stopped), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _watch(self, take_up: Callable[[], str | None], stopped: threading.Event) -> None:
        latest = self._handled
        while not stopped.wait(self._seconds):
            before, latest = latest, self._mark()
            if not latest or latest != before or latest == self._handled:  # A copy may still be going on.
                continue
            self._handled = latest
            try:
                if sha256 := take_up():
                    _log.info(f"Took up the new {self._name}, {sha256}")
            except Exception as error:  # Nothing that is wrong with a new bundle may end the server.
                _log.warning(printable(f"warning: kept the old {self._name}: {' '.join(str(error).split())}"))
