"""The kernels for few rows, and generation over the paged cache."""

import pytest
from buildsys_runtime.engine import Engine

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.passes.tile.schedule import typical_sizes
from buildsys.targets import find_target
from tests.cuda.graphs import attention, dense
from tests.generation.decoders import POISON, SINKS, Generating, continued, decoder, prompt_of, write_recipe
from tests.generation.test_paging import lowered
from tests.support import Case
from tests.vulkan.test_vulkan_cases import build_validated


@pytest.mark.parametrize("precision", [DType.FLOAT32, DType.FLOAT16], ids=str)
def test_a_gemm_of_few_rows(precision):
    case = dense(2100, 37, 3, 0, 1)
    built = build_validated(case, precision=precision)
    assert built.templates[-1] == "gemv"
    case.check(built)


@pytest.mark.parametrize(("depth", "columns", "precision"), [(21, 40, DType.FLOAT32), (128, 128, DType.FLOAT16)])
def test_attention_for_one_query(depth, columns, precision):
    case = attention(depth, columns, [(2, 1, 300), (1, 2, 1), (2, 1, 0)])
    built = build_validated(case, precision=precision)
    assert built.templates[-1] == "query_attention"
    case.check(built)


def test_a_long_k_is_split_only_where_a_norm_can_add_the_pieces():
    text = "(float[40, 1536] x) => (float[40, 72] y) { p = MatMul(x, w)  q = Add(p, b)  y = LAST }"
    normed, plain = (
        Case(text.replace("LAST", last), {"w": (1536, 72), "b": (72,)})
        for last in ("LayerNormalization(q, b, b)", "Relu(q)")
    )
    for case, pieces, launches in ((normed, 4, 3), (plain, 1, 2)):
        groups = case.tiles(arch="vulkan", precision=DType.FLOAT16).groups
        assert (groups[1].program.extent("batch"), len(groups)) == (pieces, launches)
    normed.check(build_validated(normed, precision=DType.FLOAT16))


def test_prompts_and_decoding_share_the_paged_cache(tmp_path):
    built = Generating(tmp_path, decoder(SINKS, layers=1), "target: vulkan, precision: fp16", 1e-2)
    with Engine(built.model, step_tokens=37) as engine:
        failed, *others = continued(engine, [[POISON, *prompt_of(40)], *map(prompt_of, (1, 33, 70))])
        assert failed.events[-1].finish == "failed"
        built.check(*others, *continued(engine, [prompt_of(40)]))
        (drawn,) = continued(engine, [prompt_of(5)], max_tokens=8, temperature=5, top_k=3, seed=1)
        ranks = [[token for token, _ in event.top].index(event.token) for event in drawn.events]
        assert 0 < max(ranks) < 3


def test_attention_by_fma_is_charged_for_every_sequence(tmp_path):
    """Or else it would look cheaper than cooperative matrices for many prompts."""
    recipe = write_recipe(tmp_path, decoder(layers=1), "target: vulkan, precision: fp16", "{batch: {max: 1024}}")
    tiles, template = lowered(recipe).tiles, find_target("vulkan").template("attention")
    (group,) = (each for each in tiles.groups if each.program.kind == "attention")
    program, ragged = group.program, group.program.ragged
    by_fma = template.schedules(program, TileRequest(m=8, k=64))[0]
    sizes = typical_sizes(group, tiles) | {ragged.length: 32}
    few, many = (template.cost(program, by_fma, sizes | {ragged.sequences: count}) for count in (256, 1024))
    assert many > 3.5 * few
