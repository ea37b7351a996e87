"""Builds cases for CUDA, and runs them on a Hopper GPU if there is one, else in the emulator.

Hopper has every instruction that the other architectures' kernels use, so their source is compiled for it and run too.
"""

import re
from dataclasses import replace

from buildsys.bundle.jobs import run_jobs
from buildsys.commands.opening import open_bundle
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Executable
from buildsys.ir.target import TileRequest
from buildsys.ir.tile import Variant
from buildsys.passes.dump import Dump
from buildsys.passes.execute.calls import typical_call
from buildsys.passes.order import lower_tiles
from buildsys.passes.tile.schedule import candidate_schedules
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from fuzz.devices import has_hopper
from tests.support import Built

HOPPER, AMPERE = "cuda:sm_90a", "cuda:sm_80"


class OnBestDevice(Built):
    def load(self, **options):
        return open_bundle(self.path, self.executable.target, emulate=not has_hopper(), **options)


def build(case, precision=DType.FLOAT16, template=None, request=None, arch=HOPPER, settings=None, **options):
    """Each group that `template` can run gets its first schedule that meets `request` and has these `options`.

    `settings` are further options of the target.
    """
    target, tiles = find_target(arch), case.tiles(arch=arch, precision=precision, **settings or {})
    if has_hopper():
        target = replace(target, backend=find_target(HOPPER).backend)

    def forced(group):
        if template is None or target.template(template).kind != group.program.kind:
            return group
        schedules = candidate_schedules(group.program, target, request or TileRequest())
        own = [each for each in schedules if each.template == template]
        fitting = [each for each in own if options.items() <= {**each.tile, **each.options}.items()]
        return replace(group, variants=(Variant(0, fitting[0]),))

    tiles = replace(tiles, groups=tuple(map(forced, tiles.groups)))
    asked = TargetOptions(arch, precision, **settings or {})
    lowered = lower_tiles(tiles, target, replace(asked, disabled_passes=frozenset({"chain_launches"})), Dump(None, ""))
    plan, kernels = lowered.plan, lowered.kernels
    sources = target.backend.render(list(kernels.values()))
    compiled = target.backend.compile(list(kernels.values()), sources, None, run_jobs)
    executable = Executable(arch, str(precision), "graph", plan, kernels, sources, compiled.modules, compiled.toolchain)
    built = OnBestDevice(executable)
    built.graph = tiles.source
    return built


def working_kernels(built):
    """The templates that run at the typical shape."""
    plan = built.executable.plan
    calls = (typical_call(plan, launch) for launch in plan.launches)
    return [re.sub(r"_\w{10}$", "", call.kernel) for call in calls if call.buffers]


def source_of(built, template):
    return "".join(text for name, text in built.executable.sources.items() if name.startswith(template))
