"""Writes the IR after each pass, and the rendered sources, for `--dump`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from buildsys.errors import BuildError


class Dump:
    """Files go to FOLDER/TARGET/, numbered in the order of the passes. Without a folder nothing is printed at all."""

    def __init__(self, folder: Path | None, target: str) -> None:
        self.folder = folder / target.replace(":", "_") if folder else None
        self.count = 0

    def files_at_stake(self) -> list[Path]:
        """Those that this dump might replace. Raises `BuildError` unless they lie in an earlier dump."""
        if not self.folder:
            return []
        sources = self.folder / "sources"
        if not (there := next(each for each in (sources, *sources.parents) if os.path.lexists(each))).is_dir():
            raise BuildError(f"cannot write the dump to {self.folder}: {there} is not a folder")
        stages, rendered = list(self.folder.glob("[0-9][0-9]*_*.*")), list(sources.glob("*"))
        if rendered and not any(self.folder.glob("00_*.tensor")):
            raise BuildError(f"cannot write the dump to {self.folder}: {sources} holds files that are no dump's")
        return [each for each in (*stages, *rendered) if each.is_file()]

    def after(self, name: str, level: str, text: Callable[[], str]) -> None:
        if self.folder:
            self._write(self.folder / f"{self.count:02}_{name}.{level}", text())
            self.count += 1

    def sources(self, sources: Mapping[str, str]) -> None:
        if self.folder:
            for name, text in sources.items():
                self._write(self.folder / "sources" / name, text)

    @staticmethod
    def _write(path: Path, text: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # It may be a link to a file elsewhere.
            path.write_text(text, "utf-8")
        except OSError as error:
            raise BuildError(f"cannot write the dump {path}: {error.strerror}") from None
