"""Passes and back ends go by what a template declares, never by what it is called."""

import re
from dataclasses import dataclass, replace

import pytest

from buildsys.ir.block import Ability
from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.passes.tile.schedule import candidate_schedules
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from buildsys.targets.cuda import chip_target
from buildsys.targets.cuda.chips import CHIPS, Feature
from tests.cases import CASES
from tests.cuda.devices import HOPPER
from tests.cuda.graphs import attention, dense
from tests.cuda.test_decoding import layer


@dataclass(frozen=True)
class Disguised:
    """A template under another name, whose file is spelled another way, less some abilities."""

    inner: object
    name: str
    lost: Ability

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def schedules(self, program, request):
        return [replace(each, template=self.name) for each in self.inner.schedules(program, request)]

    def lower(self, program, schedule, name):
        kernel = self.inner.lower(program, replace(schedule, template=self.inner.name), name)
        file, abilities = kernel.record.file.replace("/", "/./"), kernel.record.abilities & ~self.lost
        return replace(kernel, record=replace(kernel.record, file=file, abilities=abilities))


def lowered(graph, arch, stitch, lost=None):
    target = find_target(arch)
    if lost is not None:

        def disguised(owner):
            return replace(owner, templates=tuple(Disguised(x, x.name[::-1], lost) for x in owner.templates))

        target = replace(disguised(target), persistence=target.persistence and disguised(target.persistence))
    return lower(graph, target, TargetOptions(arch, DType.FLOAT16, stitch=stitch), Dump(None, ""))


@pytest.mark.parametrize(("arch", "stitch"), [(HOPPER, "graph"), (HOPPER, "persistent"), ("cpu", "persistent")])
def test_renaming_the_templates_changes_no_source(arch, stitch):
    """The decoder is chained and posts its results, and a GELU takes another erf in a GEMM than by itself."""

    def sources(graph, lost):
        kernels = lowered(graph, arch, stitch, lost).kernels.values()
        return [re.sub(r"\w+_[0-9a-f]{10}", "", each) for each in find_target(arch).backend.render(kernels).values()]

    for graph in (layer(), CASES["matmul_with_epilogue"].graph(), CASES["elementwise_with_broadcasts"].graph()):
        assert sources(graph, Ability.NONE) == sources(graph, None)


def test_only_what_declares_it_can_is_chained_or_posted_to():
    def chains(lost):
        return [name for name in lowered(layer(), HOPPER, "graph", lost).kernels if name.startswith("chain")]

    assert chains(Ability.NONE) and not chains(Ability.HOSTS_CHAIN)
    assert lowered(layer(), HOPPER, "persistent", Ability.HOSTS_CHAIN).posted
    assert not lowered(layer(), HOPPER, "persistent", Ability.HOSTS_CHAIN | Ability.SPLITS_AT_WAIT).posted


@pytest.mark.parametrize(
    ("feature", "calls"),
    [
        (Feature.WGMMA, ["multiply_begin"]),
        (Feature.TMA, ["tma_load", "stream_bytes"]),
        (Feature.CLUSTERS, ["tma_load_multicast", "send_four"]),
    ],
    ids=str,
)
def test_a_chip_without_a_feature_gets_no_kernel_that_uses_it(feature, calls):
    cases = (dense(1024, 128, 1, 300), attention(64, 64, [(1, 1, 530), (1, 200, 1)], narrow=True))
    programs = [group.program for each in cases for group in each.tiles(arch=HOPPER, precision=DType.FLOAT16).groups]

    def used(features):
        target = chip_target(HOPPER, replace(CHIPS["sm_90a"], features=features))
        modes = {
            (each.template, each.options.get("split", 1) > 1, each.options.get("multicast")): (program, each)
            for program in programs
            for each in candidate_schedules(program, target, TileRequest())
        }
        kernels = [target.template(x.template).lower(p, x, f"k{n}") for n, (p, x) in enumerate(modes.values())]
        sources = [text for name, text in target.backend.render(kernels).items() if name.endswith(".cu")]
        return [call for call in calls if any(f"{call}(" in text for text in sources)]

    assert used(CHIPS["sm_90a"].features) == calls and not used(CHIPS["sm_90a"].features & ~feature)
