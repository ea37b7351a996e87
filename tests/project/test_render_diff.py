"""The tool by which a refactor is proved must see what changes, in a repository that has a copy of the compiler."""

import shutil
import subprocess

from render_diff.compilers import compiler_files, render_all
from render_diff.recipes import write_recipes
from render_diff.report import report
from tests.project.conftest import ROOT


def test_it_shows_each_kind_of_change_once_and_renders_a_commit_once(tmp_path):
    repository, cache = tmp_path / "repository", tmp_path / "cache"
    for folder in ("buildsys", "templates"):
        shutil.copytree(ROOT / folder, repository / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@b -c commit.gpgsign=false commit -qm first"):
        subprocess.run(["git", "-C", repository, *command.split()], check=True)
    wanted = {f"{graph}/cuda:sm_90a/fp16/graph" for graph in ("gemv", "views")}
    recipes = write_recipes(cache, wanted.__contains__, quick=False)

    def rendered(commit=None):
        return render_all(compiler_files(repository, commit), recipes, cache, jobs=1)

    def edit(file, old, new):
        (repository / file).write_text((repository / file).read_text().replace(old, new, 1))

    committed = rendered("HEAD")
    assert committed.keys() == wanted and report(committed, rendered(), comments=True) == ([], {})
    assert len(list((cache / "results").iterdir())) == 1

    edit("templates/cuda/include/common.cuh", "#pragma once\n", "#pragma once\n// A remark.\n")
    (change,), counts = report(committed, rendered(), comments=True)
    assert change.endswith("common.cuh and 1 more\n+ // A remark.") and counts == {"sources": 2}
    assert report(committed, rendered(), comments=False) == ([], {})

    edit("buildsys/ir/tile_text.py", "    axis {name}", "    coordinate {name}")
    changes, counts = report(committed, rendered(), comments=False)
    assert "/groups\n- " in changes[0] and counts["groups"] == 2
    assert [each for each in changes if "/cuda" in each and ".cu" in each] == [changes[-1]]
    assert changes[-1].endswith("(another name)")
    assert rendered("HEAD") == committed
