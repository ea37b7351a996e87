"""Builds a case from a recipe's text, as a user would write it."""

import tempfile
from pathlib import Path
from unittest.mock import patch

from buildsys.ir.execute_text import format_plan
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower, lower_to_tiles
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from buildsys.targets import find_target
from buildsys.targets.cpu.machine import ARCHITECTURES
from tests.cuda.devices import OnBestDevice
from tests.support import Built, levels_of_this_machine


def options_of(arch, settings):
    """Matrix units multiply only 16-bit types, so that is the precision unless `settings` has one."""
    precision = "" if arch == "cpu" or "precision" in settings else "precision: fp16"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "r.yaml").write_text(f"model: none.onnx\ntarget: {arch}\n{precision}\n{settings}")
        return load_recipe(Path(folder, "r.yaml")).targets[0]


def groups_of(case, arch, settings=""):
    return lower_to_tiles(case.graph(), find_target(arch), options_of(arch, settings), Dump(None, "")).groups


def rendered(case, arch, settings=""):
    """The kernels' sources without their names, which are hashes of the schedules; and the plan."""
    target, options = find_target(arch), options_of(arch, settings)
    lowered = lower(case.graph(), target, options, Dump(None, ""))
    text = "".join(target.backend.render(list(lowered.kernels.values())).values()) + format_plan(lowered.plan)
    for name in lowered.kernels:
        text = text.replace(name, "")
    return text


def checked(case, arch, settings=""):
    with patch.dict(ARCHITECTURES, cpu=levels_of_this_machine()):
        executable = compile_graph(case.graph(), options_of(arch, settings))
    built = (OnBestDevice if arch.startswith("cuda") else Built)(executable)
    case.check(built)
    return built
