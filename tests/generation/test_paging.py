"""What the compiler makes of a decoder for `task: generate`, and what it refuses."""

import copy

import pytest
from buildsys_runtime.engine import Engine
from buildsys_runtime.timing.runs import decoding_step

from buildsys.errors import BuildError
from buildsys.passes.dump import Dump
from buildsys.passes.execute.calls import is_skipping, typical_call
from buildsys.passes.order import lower
from buildsys.pipeline import LockedEntry
from buildsys.recipe.loader import load_recipe
from buildsys.targets import find_target
from buildsys.targets.cuda.paged_attention import PagedAttention
from tests.generation.decoders import GENAI, SINKS, SOFT_CAP, Generating, continued, decoder, prompt_of, write_recipe

HOPPER = "target: 'cuda:sm_90a'"


def lowered(recipe):
    entry = LockedEntry(load_recipe(recipe).entries[0], None)
    options = entry.recipe.targets[0]
    return lower(entry.read(), find_target(options.arch), options, Dump(None, ""))


def test_every_schedule_of_attention_on_hopper(llama_on_cuda):
    """Prompts take blocks of 64 rows, many sequences split the keys among warps, and one among a cluster too."""
    with Engine(llama_on_cuda.model, cache_tokens=1024) as engine:
        llama_on_cuda.check(*continued(engine, [prompt_of(150)], max_tokens=2))
        llama_on_cuda.check(*continued(engine, [prompt_of(each) for each in (1, 2, 3, 4, 5, 6, 7, 8, 66)]))


def test_attention_with_more_blocks_on_an_sm(tmp_path, monkeypatch):
    monkeypatch.setattr("buildsys.targets.cuda.paged_attention._REGISTERS", 160)  # as many as wider heads take
    monkeypatch.setattr(PagedAttention, "cost", lambda self, _, schedule, sizes: 2 - schedule.options["high_occupancy"])
    built = Generating(tmp_path, decoder(layers=1), f"{HOPPER}, precision: fp16", 1e-2)
    kernels = built.model.manifest["targets"][built.model.target]["kernels"]
    assert any("high_occupancy=1" in each["schedule"] for each in kernels)
    with Engine(built.model, cache_tokens=512) as engine:
        built.check(*continued(engine, [prompt_of(each) for each in (1, 70)], max_tokens=[4, 2]))


@pytest.mark.parametrize(
    ("options", "settings", "tolerance"),
    [
        ({"weights": SOFT_CAP, "window": 20}, "target: cpu", 1e-4),
        ({"weights": SINKS}, "target: cpu, stitch: persistent", 1e-4),
        ({"weights": SINKS, "window": 20}, f"{HOPPER}", 1e-4),
        ({"weights": SINKS, "window": 20}, f"{HOPPER}, precision: fp16, stitch: persistent", 1e-2),
        ({"weights": SOFT_CAP}, "target: 'cuda:sm_80', precision: bf16", 4e-2),
    ],
    ids=["window and soft cap", "sinks", "float32 on cuda", "persistent on cuda", "ampere"],
)
def test_other_attentions_and_targets(tmp_path, options, settings, tolerance):
    built = Generating(tmp_path, decoder(layers=1, **options), settings, tolerance)
    with Engine(built.model, cache_tokens=512) as engine:
        built.check(*continued(engine, [prompt_of(each) for each in (1, 70)], max_tokens=[4, 2]))


def test_onnxruntime_genais_attention(tmp_path):
    built = Generating(tmp_path, GENAI)
    with Engine(built.model) as engine:
        built.check(*continued(engine, [prompt_of(each) for each in (1, 40)]))


def test_a_merged_decoder_with_only_state_is_told_of_the_task(tmp_path):
    recipe = write_recipe(tmp_path, decoder(layers=1, has_encoder=True, is_merged=True))
    recipe.write_text("model: decoder.onnx\nstate: {'present.*': 'past_key_values.*'}")
    with pytest.raises(BuildError, match=r"leaves 'present.0.encoder.key' empty.*task: generate"):
        lowered(recipe)


def test_profile_times_a_decoding_step_and_tune_says_why_it_does_not(llama, cli):
    printed = cli("profile", llama.path, "--dim", "batch=3", "--dim", "past=100")
    assert "a decoding step with batch=3, past=100" in printed and " attention_" in printed
    assert "is not tuned" in cli("tune", llama.path.with_suffix(".yaml"))


def test_a_layer_takes_six_launches_for_one_token(tmp_path):
    def launches(layers):
        plan = lowered(write_recipe(tmp_path, decoder(layers=layers), f"{HOPPER}, precision: fp16")).plan
        return sum(not is_skipping(typical_call(plan, each)) for each in plan.launches)

    assert launches(3) - launches(2) == 6


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (('("past_key_values.#.key", k#)', '(k#, "past_key_values.#.key")'), "", "present.0.key.*otherwise than by"),
        (("p# = Softmax(masked#)", "p# = Sigmoid(masked#)"), "", "node 'raw0'.*no part of an attention"),
        (("", ""), "target: 'ascend:a2'", "ascend:a2 has no paged KV cache"),
        (("", ""), "precision: int8, samples: x.npz", "takes no `precision: int8`"),
    ],
)
def test_a_cache_that_cannot_be_paged_is_refused_with_the_reason(tmp_path, change, settings, message):
    with pytest.raises(BuildError, match=message):
        lowered(write_recipe(tmp_path, decoder(layers=1, change=change), settings))


def test_a_step_of_many_sequences_can_be_described(llama):
    manifest = copy.deepcopy(llama.model.interface)
    manifest["inputs"][0]["typical_shape"][-3:-1] = [151936, 32768]
    manifest["dims"]["sampled"]["max"] = 1024
    assert decoding_step(manifest, ["batch=1024", "past=512"])["sizes"].shape[1] == 1024
