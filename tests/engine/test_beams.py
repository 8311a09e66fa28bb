"""Beams, samples and sources on the fake model, whose pages show any mix-up."""

import math
from dataclasses import replace

import numpy as np
import pytest
from fake_model import fake_engine, forgetful, greedy, outcome, scrambled
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.engine.sampling import Sampling
from tilewright.errors import InputError, ModelError

VOCABULARY = 12
RULE = scrambled(VOCABULARY)
START = 11

requests = st.tuples(
    st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=9),
    st.builds(
        lambda method, **rest: Sampling(**method, **rest),
        st.sampled_from(
            [
                {"prompt_lookup_num_tokens": 6},
                {"num_beams": 2},
                {"num_beams": 3, "num_return_sequences": 3},
                {"num_beams": 3, "temperature": 0.8, "top_k": 4},
                {"num_return_sequences": 3, "temperature": 1.0},
            ]
        ),
        max_new_tokens=st.integers(1, 11),
        seed=st.integers(0, 3),
        end_tokens=st.sampled_from([(), (0,), (0, 1)]),
        frequency_penalty=st.sampled_from([0, 0.3]),
        no_repeat_ngram_size=st.sampled_from([0, 3]),
        logprobs=st.sampled_from([None, 2]),
    ),
)


def finished(engine, *pairs):
    made = [engine.completion(*pair) for pair in pairs]
    list(engine.run(made))
    assert engine.pages_in_use == 0
    return [outcome(request) for request in made]


@settings(max_examples=120)
@given(
    st.lists(requests, min_size=1, max_size=6),
    st.sampled_from([None, START]),
    st.sampled_from([RULE, forgetful(RULE)]),
    st.integers(15, 22),
    st.integers(1, 20),
)
def test_company_chunking_preemption_and_drafts_change_nothing(pairs, start, rule, pages, budget):
    model = {"rule": rule, "vocabulary": VOCABULARY, "start_token": start}
    roomy, _ = fake_engine(**model, page_size=32)
    expected = [
        finished(roomy, (prompt, replace(sampling, prompt_lookup_num_tokens=0)))[0]
        for prompt, sampling in pairs
    ]
    tight, _ = fake_engine(**model, page_count=pages, max_step_tokens=budget)
    assert finished(tight, *pairs) == expected


@pytest.mark.parametrize("start", [None, START])
def test_preempted_beams_are_recomputed(start):
    pairs = [([n, 1, 2, 3, 4], Sampling(14, num_beams=3, num_return_sequences=3)) for n in range(3)]
    tight, forward = fake_engine(vocabulary=VOCABULARY, page_count=14, start_token=start)
    roomy, _ = fake_engine(vocabulary=VOCABULARY, start_token=start)
    assert finished(tight, *pairs) == finished(roomy, *pairs)
    assert sum(np.sum(batch.positions == 0) for batch in forward.batches) > len(pairs)


def test_enough_beams_find_the_likeliest_of_all_sequences():
    rule = scrambled(4)

    def logprob(tokens):
        rows = [rule([1, *tokens[:end]]).astype(float) for end in range(len(tokens))]
        return sum(row[t] - np.logaddexp.reduce(row) for row, t in zip(rows, tokens, strict=True))

    ranked = sorted(map(list, np.ndindex(4, 4, 4, 4)), key=logprob, reverse=True)[:5]
    engine, _ = fake_engine(vocabulary=4, page_count=256)
    (found,) = finished(engine, ([1], Sampling(4, num_beams=100, num_return_sequences=5)))
    assert [tokens for tokens, _, _ in found] == ranked
    assert [score for _, score, _ in found] == pytest.approx([logprob(t) / 4 for t in ranked])


@pytest.mark.parametrize(
    "method", [{"num_beams": 4}, {"num_return_sequences": 4, "temperature": 1}]
)
def test_sequences_share_the_prompts_work_and_pages(method):
    engine, forward = fake_engine()
    peak = []
    forward.before_step = lambda batch: peak.append(engine.pages_in_use)
    finished(engine, ([1] * 41, Sampling(4, **method)))
    assert [len(batch.tokens) for batch in forward.batches] == [41, 4, 4, 4]
    assert max(peak) == 10 + 4


def test_a_fork_copies_only_the_slots_that_differ():
    engine, forward = fake_engine(page_size=64)
    finished(engine, ([1] * 20, Sampling(30, num_beams=4)))
    first, later = forward.copies[:3], forward.copies[3:]
    assert [(start, stop) for _, _, start, stop in first] == [(0, 20)] * 3
    assert min(start for _, _, start, _ in later) >= 20
    assert np.mean([stop - start for _, _, start, stop in later]) < 6


def test_sixteen_searches_run_in_one_step_on_sources_encoded_once():
    engine, forward = fake_engine(page_count=400, start_token=0)
    finished(engine, *[([n + 1] * 30, Sampling(3, num_beams=4)) for n in range(16)])
    assert [len(batch.tokens) for batch in forward.encoded] == [16 * 30]
    assert [len(batch.tokens) for batch in forward.batches] == [16, 64, 64]


def test_long_sources_are_encoded_a_few_at_a_time_between_steps():
    engine, forward = fake_engine(page_size=64, page_count=99, max_context=2000, start_token=0)
    sources = [[1] * 400, [2] * 400, [3] * 1500, [4] * 400]
    results = engine.complete(sources, [Sampling(5)] * 4)
    assert results == [greedy(forward.rule, [*source, 0], 5) for source in sources]
    assert [len(batch.tokens) for batch in forward.encoded] == [800, 1500, 400]


def test_the_context_bounds_source_and_output_separately():
    engine, forward = fake_engine(max_context=10, start_token=0)
    assert engine.complete([[7] * 10], [Sampling()]) == [greedy(forward.rule, [7] * 10 + [0], 9)]
    with pytest.raises(InputError, match=r"11 tokens, but the context holds 10$"):
        engine.completion([7] * 11, Sampling())


def test_an_encoder_decoders_logits_follow_its_decoder_ids():
    engine, forward = fake_engine(page_count=4, max_step_tokens=3, start_token=0)
    source, decoded = [5, 6, 7, 8, 9], [0, 1, 2, 3, 4, 5, 6, 7]
    expected = [forward.rule(source + decoded[: end + 1]) for end in range(8)]
    np.testing.assert_array_equal(engine.logits(source, decoded), expected)
    with pytest.raises(InputError, match="kv_memory cannot hold"):
        engine.logits(source, [*decoded, 8])
    with pytest.raises(InputError, match="need decoder_ids, which begin with its start token, 0"):
        engine.logits(source)
    with pytest.raises(InputError, match="only for encoder-decoders"):
        fake_engine()[0].logits(source, decoded)


@settings(max_examples=150)
@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 5), st.sampled_from([None, 0]))
def test_a_request_is_refused_at_once_or_runs_to_its_end(pages, length, beams, start):
    engine, forward = fake_engine(page_count=pages, start_token=start)
    least = (length // 4 if start is None else -(-length // 4)) + beams
    if least > pages:
        with pytest.raises(InputError, match="kv_memory"):
            engine.completion([1] * length, Sampling(num_beams=beams))
        return

    def give_up(batch):
        assert len(forward.batches) < 200

    forward.before_step = give_up
    assert all(engine.complete([[1] * length] * 2, [Sampling(num_beams=beams)] * 2))


def test_the_first_sample_is_that_of_the_seed_and_the_others_differ():
    engine, _ = fake_engine()
    one, next_seed, several = finished(
        engine,
        ([1], Sampling(9, temperature=1, seed=5)),
        ([1], Sampling(9, temperature=1, seed=6)),
        ([1], Sampling(9, temperature=1, seed=5, num_return_sequences=3)),
    )
    assert several[:1] == one
    assert len({tuple(tokens) for tokens, _, _ in several + next_seed}) == 4


def test_sampled_beams_draw_without_replacement():
    chances = np.array([0.4, 0.3, 0.15, 0.1, 0.05], np.float32)
    engine, _ = fake_engine(lambda history: np.log(chances), vocabulary=5)
    samplings = [Sampling(1, temperature=1, num_beams=2, seed=seed) for seed in range(2000)]
    winners = np.ravel(engine.complete([[0]] * 2000, samplings))
    # Four of the five are drawn, and the best of them wins: token 1 if token 0 would come last.
    orders = [order for order in np.ndindex(5, 5, 5, 5) if sorted(order) == [1, 2, 3, 4]]
    drawn = chances[np.array(orders)]
    expected = np.prod(drawn / (1 - drawn.cumsum(1) + drawn), axis=1).sum()
    assert set(winners) == {0, 1}
    assert abs(winners.mean() - expected) < 4 * math.sqrt(expected / 2000)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        (3, {}, "not finite"),
        (1, {"logit_bias": dict.fromkeys(range(VOCABULARY), -math.inf)}, "rule out every token"),
        (1, {"frequency_penalty": -9e37}, "overflow"),
    ],
)
def test_a_search_that_cannot_go_on_fails_alone(first, options, message, temperature):
    engine, _ = fake_engine(
        lambda history: RULE(history) * (np.nan if history[0] == 3 else 1), vocabulary=VOCABULARY
    )
    bad = engine.completion([first], Sampling(9, temperature, num_beams=2, **options))
    good = engine.completion([2], Sampling(9, num_beams=2))
    list(engine.run([bad, good]))
    assert isinstance(bad.error, ModelError) and message in str(bad.error)
    assert [outcome(good)] == finished(engine, ([2], Sampling(9, num_beams=2)))


def test_an_end_token_outside_the_vocabulary_is_never_reached():
    engine, _ = fake_engine(vocabulary=VOCABULARY)
    sampling = Sampling(3, end_tokens={999}, min_new_tokens=2)
    assert engine.complete([[1]], [sampling]) == [greedy(RULE, [1], 3)]


@pytest.mark.parametrize(("pages", "widths"), [(64, [3, 3, 1]), (6, [2, 2, 2, 1])])
def test_groups_give_the_samples_of_one_wide_request(pages, widths):
    sampling = Sampling(9, temperature=1, seed=4)
    roomy, engine = fake_engine()[0], fake_engine(page_count=pages)[0]
    list(roomy.run([wide := roomy.completion([1, 2], replace(sampling, num_return_sequences=7))]))
    groups = engine.groups(engine.completion([1, 2], sampling), 7, most=3)
    assert [group.width for group in groups] == widths
    list(engine.run(groups))
    assert [each for group in groups for each in outcome(group)] == outcome(wide)
