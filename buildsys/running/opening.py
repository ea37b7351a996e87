"""Opens a bundle for a command, on a device or in an emulator."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import buildsys_runtime

from buildsys.bundle.reader import matching_targets, read_manifest, read_sources, watch
from buildsys.errors import BuildError
from buildsys.system.scratch import temporary_folder

# Family -> the module whose `build_emulator` makes a stand-in for the vendor's library from a target's sources.
_EMULATORS = {"cuda": "buildsys.emulators.cuda", "ascend": "buildsys.emulators.ascend"}


def open_bundle(
    bundle: Path, target: str | None = None, *, emulate: bool = False, traced: bool = False, **options: Any
) -> buildsys_runtime.Model:
    """`options` are those of `buildsys_runtime.load`. `emulate` takes the first target that has an emulator."""
    if not emulate:
        return buildsys_runtime.load(bundle, target, **options)
    from buildsys.cache.jobs import run_jobs

    check_unchanged = watch(bundle)
    names = matching_targets(read_manifest(bundle), target)
    name = next((name for name in names if has_emulator(name)), None)
    if name is None:
        raise BuildError(f"--emulate is for {' and '.join(_EMULATORS)} targets, not for {', '.join(names)}")
    emulator = importlib.import_module(_EMULATORS[name.partition(":")[0]])
    with temporary_folder() as folder:
        library = Path(folder, "emulator.so")
        sources = {
            file: "#define TRACED\n" * (traced and file.endswith(".cu")) + text
            for file, text in read_sources(bundle, name).items()
        }
        library.write_bytes(emulator.build_emulator(sources, run_jobs))
        model = buildsys_runtime.load(bundle, name, driver_library=library, **options)
    check_unchanged()  # Otherwise the emulator may hold the kernels of another bundle.
    return model


def has_emulator(target: str) -> bool:
    return target.partition(":")[0] in _EMULATORS
