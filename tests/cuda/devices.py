"""Builds cases for CUDA, and runs them on a Hopper GPU if there is one, else in the emulator.

Hopper has every instruction that the other architectures' kernels use, so their source is compiled for it and run too.
"""

import re
from dataclasses import replace

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tile import Variant
from buildsys.passes.dump import Dump
from buildsys.passes.execute.calls import typical_call
from buildsys.passes.order import lower_tiles, lower_to_tiles
from buildsys.passes.tile.schedule import candidate_schedules
from buildsys.pipeline import compile_lowered
from buildsys.recipe.options import TargetOptions
from buildsys.running.opening import open_bundle
from buildsys.targets import find_target
from fuzz.devices import has_hopper
from tests.support import Built

HOPPER, AMPERE, TURING = "cuda:sm_90a", "cuda:sm_80", "cuda:sm_75"


class OnBestDevice(Built):
    def load(self, **options):
        return open_bundle(self.path, self.executable.target, emulate=not has_hopper(), **options)


def build(case, precision=DType.FLOAT16, template=None, request=None, arch=HOPPER, settings=None, **options):
    """Each group that `template` can run gets its first schedule that meets `request` and has these `options`.

    `settings` are further options of the target. Launches are not chained, so each template is a kernel of its own.
    """
    asked = TargetOptions(arch=arch, precision=precision, **settings or {})
    asked = replace(asked, disabled_passes=asked.disabled_passes | {"chain_launches"})
    target, dump = find_target(arch), Dump(None, "")
    tiles = lower_to_tiles(case.graph(), target, asked, dump)
    if has_hopper():
        target = replace(target, backend=find_target(HOPPER).backend)

    def forced(group):
        if template is None or target.template(template).kind != group.program.kind:
            return group
        schedules = candidate_schedules(group.program, target, request or TileRequest())
        own = [each for each in schedules if each.template == template]
        fitting = [each for each in own if options.items() <= {**each.tile, **each.options}.items()]
        return replace(group, variants=(Variant(0, fitting[0]),))

    lowered = lower_tiles(replace(tiles, groups=tuple(map(forced, tiles.groups))), target, asked, dump)
    executable = compile_lowered(lowered, target.backend.render(list(lowered.kernels.values())), target, asked)
    # The label sets the tests' tolerance, which follows the arithmetic even where the weights are quantised.
    built = OnBestDevice(replace(executable, precision=str(precision)))
    built.graph = tiles.source
    return built


def working_kernels(built):
    """The templates that run at the typical shape."""
    plan = built.executable.plan
    calls = (typical_call(plan, launch) for launch in plan.launches)
    return [re.sub(r"_\w{10}$", "", call.kernel) for call in calls if call.buffers]


def source_of(built, template):
    return "".join(text for name, text in built.executable.sources.items() if name.startswith(template))
