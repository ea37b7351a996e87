"""Renders with the compiler of a commit or of the working tree, and keeps the results by a hash of its files."""

from __future__ import annotations

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

Rendering: TypeAlias = dict[str, Path]  # by file name. Equal texts have equal paths.

_WORKER = "render_diff/worker.py"
_FOLDERS = ("buildsys/", "templates/")


def compiler_files(repository: Path, commit: str | None) -> dict[str, bytes]:
    """Those of the working tree if `commit` is None. A commit that has no worker gets this one."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", repository, *arguments], check=True, stdout=subprocess.PIPE).stdout

    if commit is None:
        names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *_FOLDERS, _WORKER).decode()
        files = {name: path.read_bytes() for name in names.split("\0") if (path := repository / name).is_file()}
    else:
        with tarfile.open(fileobj=io.BytesIO(git("archive", "--end-of-options", commit))) as archive:
            members = (each for each in archive if each.isfile() and each.name.startswith((*_FOLDERS, _WORKER)))
            files = {each.name: file.read() for each in members if (file := archive.extractfile(each))}
    return {_WORKER: Path(__file__).with_name("worker.py").read_bytes()} | files


def render_all(files: Mapping[str, bytes], recipes: Mapping[str, Path], cache: Path, jobs: int) -> dict[str, Rendering]:
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
    texts, results = cache / "texts", cache / "results" / digest
    for folder in (texts, results):
        folder.mkdir(parents=True, exist_ok=True)
    indices = {name: results / f"{path.parent.name}-{path.stem}.json" for name, path in recipes.items()}
    missing = [f"{recipes[name]}\t{index}\n" for name, index in indices.items() if not index.exists()]
    with TemporaryDirectory() as copy:  # The working tree may be edited meanwhile.
        for name, data in files.items() if missing else ():
            Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
            Path(copy, name).write_bytes(data)
        environment = os.environ | {"PYTHONPATH": copy, "OPENBLAS_NUM_THREADS": "1"}
        workers = []
        for number in range(min(jobs, len(missing))):
            (share := Path(copy, f"share{number}")).write_text("".join(missing[number::jobs]))
            with share.open() as lines:
                workers.append(
                    subprocess.Popen([sys.executable, Path(copy, _WORKER), texts], stdin=lines, env=environment)
                )
        if failed := [each for each in workers if each.wait()]:
            raise subprocess.CalledProcessError(failed[0].returncode, _WORKER)
    return {
        name: {file: texts / text for file, text in json.loads(index.read_text()).items()}
        for name, index in indices.items()
    }
