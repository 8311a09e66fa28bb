"""Reuse on the fake model, whose pages show any slot that comes from another history."""

from dataclasses import replace

import numpy as np
import pytest
from fake_model import fake_engine, forgetful, greedy, outcome, scrambled
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.engine.sampling import Sampling
from tilewright.errors import InputError

RULE = scrambled(3)  # with so few tokens, prompts and answers often begin alike
METHODS = [
    Sampling(),
    Sampling(prompt_lookup_num_tokens=6),
    Sampling(num_beams=2),
    Sampling(num_return_sequences=2, temperature=1, seed=1),
    Sampling(prompt_logprobs=1, logprobs=0),
    Sampling(prompt_logprobs=0, num_beams=2),
]
requests = st.tuples(
    st.builds(
        lambda shared, own: ([0, 1, 2, 1] * 3)[:shared] + own,
        st.integers(0, 12),
        st.lists(st.integers(0, 2), min_size=1, max_size=4),
    ),
    st.builds(replace, st.sampled_from(METHODS), max_new_tokens=st.integers(1, 8)),
)


def rows(forward):
    return sum(len(batch.tokens) for batch in forward.batches)


@settings(max_examples=120)
@given(
    st.lists(st.lists(requests, min_size=1, max_size=4), min_size=2, max_size=4),
    st.sampled_from([RULE, forgetful(RULE)]),
    st.integers(10, 16),
    st.sampled_from([1, 3, 100]),
    st.integers(1, 20),
    st.integers(0, 12),
    st.integers(1, 3),
)
def test_reuse_changes_no_result_and_leaks_no_page(
    waves, rule, pages, kept, budget, cancel_at, depth
):
    engine, _ = fake_engine(
        rule, vocabulary=3, page_count=pages, prefix_pages=kept, max_step_tokens=budget, depth=depth
    )
    for wave in waves:
        *together, doomed = [engine.completion(*pair) for pair in [*wave, wave[0]]]
        for change, _ in enumerate(engine.run([doomed, *together])):
            if change == cancel_at:
                doomed.cancel()
        for pair, request in zip(wave, together, strict=True):
            fresh, _ = fake_engine(rule, vocabulary=3)
            list(fresh.run([alone := fresh.completion(*pair)]))
            assert outcome(request) == outcome(alone)
            assert request.prompt_logprobs == alone.prompt_logprobs
        assert engine.pages_in_use == 0 and engine.scheduler.pool.idle <= kept


def test_only_what_is_new_is_computed():
    engine, forward = fake_engine(RULE, vocabulary=3, prefix_pages=20)
    prompt = [0, 1, 2] * 6
    (answer,) = engine.complete([prompt], [Sampling(5)])
    for later, new in (
        (prompt, 1),
        ([*prompt[:10], 0, 0, 0], 3),  # it parts within a page
        ([*prompt, *answer, 2], 2),  # the next turn of a chat
        ([1, *prompt], 19),
    ):
        before, request = rows(forward), engine.completion(later, Sampling(1))
        list(engine.run([request]))
        assert request.tokens[-1:] == greedy(RULE, later, 1)
        assert (rows(forward) - before, request.reused) == (new, len(later) - new)


def test_running_requests_share_the_pages_of_one_beginning():
    engine, forward = fake_engine(RULE, vocabulary=3, prefix_pages=1, max_step_tokens=8)
    held = []
    forward.before_step = lambda batch: held.append(engine.pages_in_use)
    engine.complete([[1] * 40 + [token] for token in range(3)], [Sampling(3)] * 3)
    assert (max(held), rows(forward)) == (10 + 3, 40 + 3 * 3)


def test_the_least_recently_used_ending_goes_first():
    engine, _ = fake_engine(RULE, vocabulary=3, prefix_pages=5)

    def reused(token):
        list(engine.run([request := engine.completion([token] * 9, Sampling(1))]))
        return request.reused

    assert [reused(token) for token in (0, 1, 0, 2, 0)] == [0, 0, 8, 0, 8]
    assert reused(1) == 0


def test_resident_pages_stay_within_the_limit():
    engine, forward = fake_engine(page_count=1000, prefix_pages=6)
    for first in range(50):
        engine.complete([[first] * 10], [Sampling(2)])
    assert np.flatnonzero((forward.pages >= 0).any((1, 2))).max() < 6 + 3


def test_a_decoder_reuses_nothing_from_another_source():
    engine, _ = fake_engine(forgetful(RULE), vocabulary=3, prefix_pages=20, start_token=0)
    engine.complete([[1]], [Sampling(12)])
    assert engine.scheduler.pool.idle == 0
    with pytest.raises(InputError, match="no log-probabilities for its prompt"):
        engine.completion([1], Sampling(prompt_logprobs=0))


def test_a_cached_prompt_is_scored_again_in_full():
    engine, _ = fake_engine(RULE, vocabulary=3, prefix_pages=20, max_step_tokens=7)
    prompt = [2, 0, 1, 1] * 5
    logits = np.array([RULE(prompt[:end]) for end in range(1, 20)], float)
    expected = logits[range(19), prompt[1:]] - np.log(np.exp(logits).sum(1))
    for _ in range(2):
        list(engine.run([request := engine.completion(prompt, Sampling(2, prompt_logprobs=0))]))
        actual = [entry.logprob for entry in request.prompt_logprobs]
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert request.tokens[20:] == greedy(RULE, prompt, 2)
