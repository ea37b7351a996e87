"""The choice of a token, against the distribution that its options define."""

import numpy as np
import pytest
from buildsys_runtime.engine import Engine

from tests.generation.decoders import VOCABULARY, continued, prompt_of

PROMPT, DRAWS = prompt_of(4), 3000


def distribution(logits, temperature, top_k=VOCABULARY, top_p=1):
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()) / temperature) * (np.arange(VOCABULARY) < top_k)
    weights *= weights.cumsum() - weights < top_p * weights.sum()
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.3},
        {"temperature": 2, "top_k": 7},
        {"temperature": 1, "top_p": 0.4},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.7},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_they_are_likely(llama, options):
    (logits,) = llama.reference.logits(PROMPT, [0])
    with Engine(llama.model) as engine:
        drawn = continued(engine, [PROMPT] * DRAWS, max_tokens=1, top_logprobs=0, seed=[*range(DRAWS)], **options)
    counts = np.bincount([each.tokens[0] for each in drawn], minlength=VOCABULARY)
    expected = DRAWS * distribution(logits, **options)
    assert not counts[expected == 0].any() and counts[expected > 15].all()
    # Pearson's statistic has the number of cells as its mean, and twice that as its variance.
    cells = expected > 5
    assert ((counts - expected)[cells] ** 2 / expected[cells]).sum() < cells.sum() + 4 * np.sqrt(2 * cells.sum())


@pytest.mark.parametrize("device", ["llama", "llama_on_cuda"])
def test_penalties_apply_to_the_tokens_that_their_definitions_name(device, request):
    built = request.getfixturevalue(device)
    presence, frequency, repetition = [0, -2, 0.5], [0, -1, 0], [1, 1, 1.7]
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "repetition_penalty": repetition}
    with Engine(built.model, cache_tokens=256) as engine:
        answers = continued(engine, [prompt_of(20)] * 3, max_tokens=4, **options)
    for n, answer in enumerate(answers):
        for place, logits in enumerate(built.reference.logits(answer.prompt, answer.tokens)):
            counts = np.bincount(answer.tokens[:place], minlength=VOCABULARY)
            seen, limit = [*answer.prompt, *answer.tokens[:place]], 2 * built.tolerance * np.abs(logits).max()
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * repetition[n], logits[seen] / repetition[n])
            logits -= presence[n] * (counts > 0) + frequency[n] * counts
            tokens, logprobs = zip(*answer.events[place].top, strict=True)
            expected = logits - np.logaddexp.reduce(logits)
            np.testing.assert_allclose(logprobs, expected[list(tokens)], rtol=0, atol=limit)
            np.testing.assert_allclose(logprobs, np.sort(expected)[::-1][: len(tokens)], rtol=0, atol=limit)


def test_a_seed_draws_the_same_tokens_on_either_device(llama, llama_on_cuda):
    """But for a race so close that rounding decides it."""
    options = {"max_tokens": 1, "top_logprobs": 0, "seed": [*range(16)], "temperature": 1.2, "top_k": 50, "top_p": 0.9}
    drawn = []
    for built in (llama, llama_on_cuda):
        with Engine(built.model, cache_tokens=1024) as engine:
            drawn.append(np.array([each.tokens[0] for each in continued(engine, [PROMPT[:1]] * 16, **options)]))
    assert len(set(drawn[0])) > 8 and (drawn[0] != drawn[1]).sum() <= 1


def test_a_first_logit_far_below_the_others_does_not_overflow_their_total(llama):
    prompts = ([0, token] for token in range(VOCABULARY))
    prompt, logits = next((x, each) for x in prompts for each in llama.reference.logits(x, [0]) if each[0] < -0.5)
    logits[prompt] = np.where(logits[prompt] < 0, logits[prompt] * 1000, logits[prompt] / 1000)
    with Engine(llama.model) as engine:
        (answer,) = continued(engine, [prompt], max_tokens=1, repetition_penalty=1000)
    assert answer.events[0].logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-4)
