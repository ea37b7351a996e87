"""Holds a build against its lock file: refuses a difference when frozen, and otherwise records and reports it."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path

from buildsys.errors import BuildError, CheckFailed
from buildsys.lock.file import Pins, differences, format_lock, listed, lock_path, read_lock
from buildsys.system.atomic import replacing

_log = logging.getLogger("buildsys")


class Lock:
    def __init__(self, recipe: Path, *, frozen: bool) -> None:
        self._recipe, self._frozen = recipe, frozen
        self.path = lock_path(recipe)
        self.pins = read_lock(self.path)
        if frozen and self.pins is None:
            raise BuildError(f"--frozen needs {self.path}, which does not exist: `{self._command}` writes it")

    @property
    def _command(self) -> str:
        return f"buildsys lock {shlex.quote(str(self._recipe))}"

    def check(self, section: str, pins: Pins) -> None:
        if self._frozen and self.pins and (lines := list(differences(self.pins[section], pins))):
            what = "inputs differ" if section == "inputs" else "inputs are the same, but its result differs"
            is_tuned = section == "outputs" and "tuned" in self.pins
            hint = " A `buildsys tune` that was interrupted leaves it so; run that again to finish." * is_tuned
            raise CheckFailed(
                f"the build's {what} from {self.path} (locked -> now):{listed(lines)}\n"
                f"Nothing was written. To accept this, run `{self._command}` or build without --frozen.{hint}"
            )

    def save_winners(self, target: str, changes: Mapping[str, str | None]) -> None:
        """None removes an entry."""
        assert self.pins is not None
        tuned = self.pins.setdefault("tuned", {})
        tuned[target] = {key: text for key, text in {**tuned.get(target, {}), **changes}.items() if text is not None}
        with replacing(self.path) as file:
            file.write(format_lock(self.pins).encode())

    def save(self, pins: Pins, *, required: bool) -> None:
        """Unless it is `required`, a folder that cannot be written to is no reason to fail a finished build."""
        if self.pins is None:
            message = f"Wrote {self.path}"
        elif lines := [line for section in pins for line in differences(self.pins.get(section), pins[section])]:
            message = f"Updated {self.path}:{listed(lines)}"
        else:
            return
        try:
            with replacing(self.path) as file:
                file.write(format_lock(pins).encode())
                if (read_lock(self.path) or {}).get("tuned", {}) != (self.pins or {}).get("tuned", {}):
                    raise BuildError(f"{self.path} was left as it is: its tuned winners changed during the build")
        except BuildError as error:
            if required:
                raise
            _log.warning("warning: %s", error)
        else:
            _log.info("%s", message)
