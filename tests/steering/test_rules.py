"""What rules match, what they do to the groups, and how they are refused."""

import pytest

from buildsys import BuildError
from buildsys.ir.dtypes import DType
from tests.cases import CASES, RESIDUAL_NETWORK
from tests.steering.recipes import checked, groups_of
from tests.steering.test_schema_walk import ATTENTION, CHAIN, CONVOLUTION, MAP, MATMUL
from tests.support import Case


def branches(count):
    inputs, outputs = (", ".join(f"float[rows, 64] {name}{n}" for n in range(count)) for name in "xy")
    nodes = "  ".join(f"p{n} = MatMul(x{n}, w{n})  y{n} = Mul(p{n}, scale)" for n in range(count))
    weights = {f"w{n}": (64, 64) for n in range(count)}
    # Without an input in common, each branch could have a number of rows of its own.
    text = f"({inputs}, float[rows, 1] scale) => ({outputs}) {{ {nodes} }}"
    return Case(text, weights, ({"rows": 70}, {"rows": 0}, {"rows": 3}))


def nodes_of(groups):
    return [" ".join(origin.name for each in group.members for origin in each.origins) for group in groups]


def test_eight_branches_take_one_launch_with_breadth_fusion_and_eight_without(arch):
    # Ascend's matrix unit cannot take the Mul in, so each branch is two groups there.
    each = 2 if arch.startswith("ascend") else 1
    assert len(checked(branches(8), arch, "precision: fp32").executable.plan.launches) == each
    assert len(groups_of(branches(8), arch, "precision: fp32\nfusion: {breadth: false}")) == 8 * each


def test_more_branches_than_a_launch_holds(arch):
    launches = checked(branches(17), arch).executable.plan.launches
    assert {launch.calls[-1].dispatch.members for launch in launches} == {16, 1}


def test_groups_of_one_structure_that_depend_on_each_other_stay_apart():
    assert all(not group.siblings for group in groups_of(CHAIN, "cpu"))


def test_a_bad_index_in_any_member_is_reported():
    case = Case(
        "(int64[3] i, int64[3] j) => (float[3, 4] y, float[3, 4] z) { y = Gather(u, i)  z = Gather(v, j) }",
        {"u": (2, 4), "v": (2, 4)},
    )
    built, inputs = checked(case, "cpu"), case.inputs({})
    assert len(built.executable.plan.launches) == 1
    with built.load() as model, pytest.raises(Exception, match="out of range"):
        model.run(inputs | {"j": inputs["j"] + 2})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", ["a b", "c", "d", "y"]),
        ("fusion: {boundaries: [a]}\npasses: {fold_scales: true}", ["a", "c b", "d", "y"]),
        ("fusion: {rules: [{match: Mul, depth: false}]}", ["a", "b", "c", "d", "y"]),
        ("fusion: {depth: false, rules: [{match: '[bc]', depth: true}]}", ["a", "c b", "d", "y"]),
    ],
)
def test_what_is_fused(settings, expected):
    assert nodes_of(groups_of(CHAIN, "cpu", settings)) == expected


def test_a_boundary_inside_attention_stays():
    assert "attention" not in [group.program.kind for group in groups_of(ATTENTION, "cpu", "fusion: {boundaries: p}")]


def test_a_pinned_node_computes_in_its_precision_from_inputs_that_were_not_rounded():
    groups = groups_of(CHAIN, "cuda:sm_90a", "precision: {default: fp16, rules: [{match: c, precision: fp32}]}")
    products = {group.origins[0].name: group for group in groups if group.program.kind == "contract"}
    assert [each.program.operand_type for each in products.values()].count(DType.FLOAT32) == 1
    read = {each.dtype for each in products["c"].program.parameters if each.dtype.is_float and not each.written}
    assert read == {DType.FLOAT32}


def test_a_later_rule_overrides_only_the_keys_that_it_gives():
    rules = "tiling: [{match: MatMul, cube: {m: 30, n: 128}}, {match: y, cube: {m: 12}}]"
    tile = groups_of(MATMUL, "cpu", rules)[0].variants[0].schedule.tile
    assert (tile["row"], tile["column"]) == (12, 128)


@pytest.mark.parametrize(
    ("case", "settings", "count"),
    [
        (MATMUL, "tiling: [{match: ID, split_k: 2, cube: {m: 12}}]", 2),
        (CASES["matmul_with_epilogue"], "fusion: {rules: [{match: ID, depth: false}]}", 3),
    ],
)
def test_a_group_id_works_for_a_rule_that_changes_the_group(case, settings, count):
    (group,) = groups_of(case, "cpu")
    assert len(groups_of(case, "cpu", settings.replace("ID", group.id))) >= count


@pytest.mark.parametrize(
    ("case", "arch", "settings", "message"),
    [
        (MAP, "cpu", "fusion: {boundaries: [Exq]}", "r.yaml:4:23: the boundary 'Exq' matches no node; did you mean"),
        (MAP, "cpu", "fusion: {rules: [{match: Conv, depth: no}]}", "fusion rule 'Conv' matches no node"),
        (MAP, "cpu", "fusion: {rules: [{match: Exp}]}", "needs depth or breadth"),
        (MAP, "cpu", "precision: {rules: [{match: x*, precision: fp16}]}", "precision rule 'x*' matches no node"),
        (MAP, "cpu", "tiling: [{match: generic_0123456789, split_k: 2}]", "matches no group"),
        (MATMUL, "cpu", "tiling: [{match: y, conv: {m: 8}}]", "matches no convolution"),
        (MATMUL, "cpu", "tiling: [{match: y, attention: {keys: 64}}]", "matches no group with attention"),
        (MATMUL, "ascend:a2", "tiling: [{match: y, attention: {keys: 64}}]", "matches no attention"),
        (MATMUL, "cpu", "tiling: [{match: y, cube: {m: [8, 16]}}]", "up to 6 rows; the nearest legal value is 6"),
        (MATMUL, "vulkan", "tiling: [{match: y, cube: {k: 64}, buffers: 2}]", "x 64 floats are 65536 bytes"),
        (CONVOLUTION, "ascend:a2", "tiling: [{match: y, l1_reuse: 2}]", "nearest legal value is 1"),
        (RESIDUAL_NETWORK, "cpu", "tiling: [{match: Conv, conv: {algorithm: direct, m: 8}}]", "size its tile with vec"),
        (CASES["convolutions"], "cpu", "tiling: [{match: y, conv: {algorithm: winograd}}]", "winograd needs"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(case, arch, settings, message):
    with pytest.raises(BuildError) as error:
        groups_of(case, arch, settings)
    assert message in str(error.value)
