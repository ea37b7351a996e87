"""The scheduler and the paged cache: whatever shares a step or a block, each request gets the model's own answer."""

import queue

import numpy as np
import pytest
from buildsys_runtime import Error
from buildsys_runtime.compile import WARNINGS
from buildsys_runtime.engine import Engine
from buildsys_runtime.library import Status, find_library

from tests.generation.decoders import POISON, VOCABULARY, Generating, continued, decoder, prompt_of
from tests.runtime.test_native import RUNTIME, run

LENGTHS = (1, 31, 32, 33, 70, 2)


def assert_idle(engine):
    now = engine.statistics()
    assert (now.waiting, now.running, now.free_blocks) == (0, 0, now.blocks)


@pytest.mark.parametrize("step_tokens", [5, 37, 128])
def test_prompts_go_in_chunks_beside_sequences_that_decode(llama, step_tokens):
    with Engine(llama.model, step_tokens=step_tokens) as engine:
        llama.check(*continued(engine, [prompt_of(each) for each in LENGTHS], max_tokens=[9, 3, 1, 4, 2, 35]))
        assert_idle(engine)


def test_full_blocks_are_shared_by_their_whole_prefix(llama):
    first, other = prompt_of(96), prompt_of(32, seed=1)
    with Engine(llama.model) as engine:
        continued(engine, [first])
        # The last token is always computed. The third prompt has the first's second block, after another prefix.
        llama.check(*continued(engine, [first, first[:70] + other, other + first[32:70]]))
        assert engine.statistics().shared_tokens == 64 + 64
        assert_idle(engine)


def test_a_full_cache_makes_the_youngest_start_again(llama):
    with Engine(llama.model, cache_tokens=6 * 32) as engine:
        prompts = [prompt_of(30, seed) for seed in range(3)]
        llama.check(*continued(engine, prompts, max_tokens=40))
        crowded = continued(engine, prompts, max_tokens=40, temperature=1, seed=5)
        assert engine.statistics().preemptions > 1
        assert crowded[2].tokens == continued(engine, prompts[2:], max_tokens=40, temperature=1, seed=5)[0].tokens
        assert_idle(engine)


@pytest.mark.parametrize("device", ["llama", "llama_on_cuda"])
def test_a_nan_fails_only_its_own_request_and_stays_in_no_block(device, request):
    built, poisoned = request.getfixturevalue(device), [POISON, *prompt_of(40)]
    with Engine(built.model, cache_tokens=4 * 32) as engine:
        failed, beside = continued(engine, [poisoned, prompt_of(5)])
        assert (failed.events[-1].finish, "NaN" in failed.events[-1].message) == ("failed", True)
        assert failed.events[-1].status == Status.INVALID_INPUT
        built.check(beside, *continued(engine, [prompt_of(each) for each in (1, 2, 3)], max_tokens=2))
        assert_idle(engine)


def test_a_step_that_was_queued_ahead_outlives_a_request_that_ends(llama_on_cuda):
    """The second request's token of the next step is in the row after the first's, which nobody reads."""
    prompts = [prompt_of(2), prompt_of(31)]
    with Engine(llama_on_cuda.model, cache_tokens=3 * 32) as engine:
        (first,) = continued(engine, prompts[:1], max_tokens=1)
        ended, beside = continued(engine, prompts, end_tokens=[tuple(first.tokens), ()])
        assert [each.finish for each in ended.events] == ["stop"]
        llama_on_cuda.check(beside)
        assert engine.statistics().computed_tokens == 2 + 2 + 31 + 2
        # These outgrow the cache while a step is in flight.
        llama_on_cuda.check(*continued(engine, [prompt_of(32, seed) for seed in (1, 2)]))
        assert engine.statistics().preemptions == 1
        assert_idle(engine)


def test_an_overflow_with_two_steps_in_flight_fails_only_its_own_request(tmp_path):
    """The model multiplies one token's hidden units by a number that no analysis of its weights can foresee."""
    huge = 7
    scaled = """plain# = Mul(open#, up#)  id# = Cast<to = 1>(input_ids)  wide# = Unsqueeze(id#, two)
        off# = Sub(wide#, near)  size# = Abs(off#)  h# = Div(plain#, size#)"""
    case = decoder(layers=1, change=("h# = Mul(open#, up#)", scaled))
    case.weights["near"] = np.array(huge + 1e-6, np.float32)
    built = Generating(tmp_path, case, "target: 'cuda:sm_90a', precision: fp16", 1e-2)
    with Engine(built.model, cache_tokens=4 * 32, step_tokens=4) as engine:
        beside, failed = continued(engine, [[1, 2, 3], [4, huge, 5]])
        assert "overflows fp16" in failed.events[-1].message
        built.check(beside)
        assert_idle(engine)


def test_a_request_ends_at_an_end_token_at_the_longest_length_or_when_it_is_cancelled(llama):
    with Engine(llama.model, max_running=1) as engine:
        (whole,) = continued(engine, [prompt_of(250)], max_tokens=0)
        assert len(whole.tokens) == engine.statistics().max_length - 250 == 6
        (ended,) = continued(engine, [prompt_of(250)], end_tokens=(whole.tokens[0],))
        assert [(each.token, each.finish) for each in ended.events] == [(whole.tokens[0], "stop")]
        running, waiting = [], queue.SimpleQueue()

        def cancel_both(event):
            running.append(event.finish)
            for number in numbers:
                engine.cancel(number)

        with engine._changed:
            numbers = [engine.submit([1], cancel_both), engine.submit([2], waiting.put)]
        assert waiting.get(timeout=60).finish == "cancelled"
        llama.check(*continued(engine, [[3]]))
        assert running == [None, "cancelled"]
        assert_idle(engine)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt"),
        ([VOCABULARY], {}, "200"),
        ([-1], {}, "-1"),
        ([0] * 256, {}, "256"),
        ([0], {"temperature": float("nan")}, "temperature"),
        ([0], {"source": [1]}, "no encoder"),
    ],
)
def test_a_bad_request_is_refused(llama, prompt, options, message):
    with Engine(llama.model) as engine, pytest.raises(Error, match=message):
        engine.submit(prompt, print, **options)


def test_a_full_queue_refuses_at_once(llama):
    with Engine(llama.model, max_waiting=2) as engine, pytest.raises(Error, match="2 requests are waiting"):
        continued(engine, [[1], [2], [3]])


@pytest.mark.parametrize(
    ("is_merged", "settings", "tolerance"),
    [(True, "target: cpu", 1e-4), (False, "target: 'cuda:sm_90a', precision: fp16", 1e-2)],
)
def test_each_request_attends_to_its_own_source(tmp_path, is_merged, settings, tolerance):
    built = Generating(tmp_path, decoder(layers=1, has_encoder=True, is_merged=is_merged), settings, tolerance)
    sources = [prompt_of(each) for each in (1, 33, 70)]
    with Engine(built.model, cache_tokens=4 * 32) as engine:
        built.check(*continued(engine, [prompt_of(33)] * 3, sources))
        assert engine.statistics().shared_tokens == 0
        assert_idle(engine)


def test_the_c_example_generates_without_python(llama, tmp_path):
    folder, program = find_library().parent, tmp_path / "generate"
    linking = (f"-L{folder}", "-lbuildsys_runtime", f"-Wl,-rpath,{folder}")
    run("cc", RUNTIME / "examples" / "generate.c", f"-I{RUNTIME / 'include'}", *WARNINGS, *linking, "-o", program)
    printed = np.array(run(program, llama.path, "5", "6", "7").split(), int).reshape(-1, 2)
    with Engine(llama.model) as engine:
        expected = continued(engine, [[5, 6, 7]] * 2, max_tokens=16, temperature=[0, 0.8], seed=1)
    assert [printed[printed[:, 0] == n, 1].tolist() for n in range(2)] == [each.tokens for each in expected]
