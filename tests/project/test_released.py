"""Recipes and lock files of release 0.1.0 still apply whole. It wrote the locks in released/, so never renew them.

A group's id hashes its printed Tile IR. So these tests fail if that text changes, or what is fused into a group, or the
name of a template or of a schedule's option: each would silently cost users their tuning, or break their rules.
"""

from pathlib import Path

import pytest

from buildsys.lock.file import lock_path, read_lock
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.passes.tile.schedule import tuning_key, typical_variant
from buildsys.pipeline import LockedEntry
from buildsys.recipe.loader import load_recipe
from buildsys.targets import find_target

FOLDER = Path(__file__).with_name("released")
# int4 has gained zero points, so its GEMMs are other kernels. Rules still find them, but timings no longer apply.
IN_INT4 = {"contract_18a4ae2d41": "projection", "contract_60e719b379": "output"}


def targets_of(*names):
    return [(name, each.arch) for name in names for each in load_recipe(FOLDER / f"{name}.yaml").targets]


def follow(name, arch):
    """The lock, the options that come of it, and each group with its schedule at the typical shape."""
    recipe = load_recipe(FOLDER / f"{name}.yaml")
    entry = LockedEntry(recipe, read_lock(lock_path(recipe.path)))
    options = entry.options(next(each for each in recipe.targets if each.arch == arch))
    pinned = dict(options.calibration.ranges)
    tiles = lower_to_tiles(entry.read(), find_target(arch), options, Dump(None, ""))
    assert options.calibration.ranges == pinned, "some range was measured anew"
    keys = (each.origins[0].name if each.program.weight_format else tuning_key(each, tiles) for each in tiles.groups)
    chosen = {key: typical_variant(group, tiles).schedule for key, group in zip(keys, tiles.groups, strict=True)}
    return entry.pins, options, chosen


@pytest.mark.parametrize(("name", "arch"), targets_of("tuned", "calibrated"))
def test_every_group_takes_its_tuned_schedule_and_its_ranges(name, arch):
    """The winners are not what the cost model chose, wherever it had a choice."""
    lock, options, chosen = follow(name, arch)
    kept = {key: each for key, each in lock["tuned"][arch].items() if key.split()[0] not in IN_INT4}
    assert {key: str(schedule) for key, schedule in chosen.items() if key not in IN_INT4.values()} == kept
    ranges = lock["ranges"][arch] if name == "calibrated" else {}
    assert {tensor: options.calibration.ranges[tensor] for tensor in options.calibration.used} == ranges


@pytest.mark.parametrize(
    ("arch", "tiles"),
    [
        ("cpu", {"contract_17bda45942": {"row": 12}}),
        ("cuda:sm_90a", {"contract_865336a808": {"row": 128, "column": 48}}),
        (
            "cuda:sm_80",
            {
                "projection": {"row": 128},
                "generic_2deef41d89": {"row": 2},
                "attention_c926acf646": {"key": 48},
            },
        ),
    ],
)
def test_rules_find_the_groups_that_they_name_by_id(arch, tiles):
    """Fusion and precision rules change the groups that they name, and so those ids are gone."""
    _, options, chosen = follow("ruled", arch)
    schedules = {key.split()[0]: schedule for key, schedule in chosen.items()}
    for id, tile in tiles.items():
        assert tile.items() <= schedules[id].tile.items()
    assert schedules.keys().isdisjoint(rule.match for rule in (*options.fusion.rules, *options.precision_rules))
