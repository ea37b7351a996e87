"""`precision: {kv_cache: fp8}`."""

import numpy as np
import pytest
from buildsys_runtime.engine import Engine

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import CacheWrite
from tests.generation.decoders import POISON, SINKS, Generating, continued, decoder, prompt_of, write_recipe
from tests.generation.test_paging import HOPPER, lowered


def settings(default, target=HOPPER):
    return f"{target}, precision: {{default: {default}, kv_cache: fp8}}"


def cache_types(plan):
    writes = (node for node in plan.tiles.source.nodes if isinstance(node, CacheWrite))
    return [node.output.dtype for node in writes if node.output.name != "step.chosen.written"]


def listed(continuations):
    """Of each prompt's tokens, the log-probabilities of the likeliest, whichever they are."""
    return np.array([[logprob for _, logprob in event.top] for each in continuations for event in each.events])


def test_tensor_cores_read_it_as_the_plain_kernel_does(tmp_path):
    """A few misplaced elements could pass fp8's tolerance of the model, but not this one of each other."""
    case, found = decoder(SINKS, layers=1), []
    for default in ("fp32", "fp16"):
        (folder := tmp_path / default).mkdir()
        built = Generating(folder, case, settings(default), 5e-2)
        with Engine(built.model, cache_tokens=1024) as engine:
            failed, *many = continued(engine, [[POISON, 1], *map(prompt_of, (1, 2, 3, 4, 5, 66))], max_tokens=2)
            alone = continued(engine, [prompt_of(150)], max_tokens=2)
        assert built.model.manifest["targets"][built.model.target]["precision"] == str(DType.FLOAT8)
        assert failed.events[-1].finish == "failed"
        built.check(*many, *alone)
        found.append(listed([*many, *alone]))
    np.testing.assert_allclose(*found, rtol=0, atol=0.02)


def test_it_is_loaded_by_tma_and_costs_no_launch(tmp_path):
    case = decoder(layers=1)
    wide = lowered(write_recipe(tmp_path, case, f"{HOPPER}, precision: fp16"))
    narrow = lowered(write_recipe(tmp_path, case, settings("fp16")))
    assert cache_types(narrow) == [DType.UINT8] * 2
    assert len(narrow.plan.launches) == len(wide.plan.launches)
    attentions = [each for each in narrow.kernels.values() if each.kind == "attention"]
    assert attentions and all(len(each.dispatch.tensor_maps) == 2 for each in attentions)


def test_a_cache_with_no_close_bound_keeps_its_type_and_the_build_says_so(tmp_path, caplog):
    case = decoder(layers=2, change=("n# = RMSNormalization(x#, positive_width)", "n# = Identity(x#)"))
    assert cache_types(lowered(write_recipe(tmp_path, case, settings("fp32")))) == [DType.FLOAT32] * 4
    assert "leaves 2 of 2 attentions as they were" in caplog.text


def test_a_target_without_fp8_refuses_it(tmp_path):
    with pytest.raises(BuildError, match="cuda:sm_80 cannot convert fp8"):
        lowered(write_recipe(tmp_path, decoder(layers=1), settings("fp16", "target: 'cuda:sm_80'")))
