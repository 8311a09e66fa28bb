import numpy as np
import pytest
from fake_model import fake_engine, greedy, reciting, scrambled

from tilewright.engine.drafts import Drafter, draft_lengths
from tilewright.engine.sampling import Sampling

TEXT = np.random.default_rng(0).permutation(200).tolist()
COPYING = reciting(TEXT, 200, lambda history: 0)


def drafting(count, longest=16):
    return Sampling(count, prompt_lookup_num_tokens=longest)


def rows(forward):
    return [len(batch.tokens) for batch in forward.batches[1:]]


@pytest.mark.parametrize("start", [None, 7])
@pytest.mark.parametrize("longest", [3, 16])
def test_an_answer_that_copies_the_prompt_or_source_takes_few_steps(start, longest):
    engine, forward = fake_engine(
        COPYING, vocabulary=200, max_context=400, page_count=100, start_token=start
    )
    history = TEXT if start is None else [*TEXT, start]
    assert engine.complete([TEXT], [drafting(150, longest)]) == [greedy(COPYING, history, 150)]
    assert max(rows(forward)) == longest + 1
    assert len(forward.batches) <= 150 / (longest + 1) + 8
    assert sum(rows(forward)) == 149  # nothing is drafted past max_new_tokens


def test_drafts_that_miss_stop_and_start_again_once_they_would_hit():
    def rule(history):
        if len(history) < 400:
            return scrambled(40)(history)
        return np.eye(1, 40, history[-50], np.float32)[0]

    engine, forward = fake_engine(rule, vocabulary=40, max_context=600, page_count=150)
    assert engine.complete([[0]], [drafting(550)]) == [greedy(rule, [0], 550)]
    missing = [len(batch.tokens) - 1 for batch in forward.batches if batch.positions[0] < 398]
    assert 0 < sum(missing) < 15
    assert len(forward.batches) < 400 + 40


def test_the_first_token_and_large_batches_get_no_drafts():
    engine, forward = fake_engine(COPYING, vocabulary=200, page_count=999, max_step_tokens=9999)
    engine.complete([TEXT + TEXT[:20]], [drafting(9)])
    assert [len(batch.tokens) for batch in forward.batches] == [220, 8]
    forward.batches.clear()
    engine.complete([TEXT + TEXT[:20]] * 16, [drafting(9)] * 16)
    assert rows(forward) == [16] * 8


def test_rows_go_to_the_likeliest_guesses_while_they_pay():
    sure, doubtful = [0.95, 0.9, 0.85, 0.8], [0.3]
    assert draft_lengths([doubtful], rows=1, room=99) == [1]
    assert draft_lengths([doubtful], rows=8, room=99) == [0]
    assert draft_lengths([doubtful, sure], rows=2, room=99) == [0, 4]
    assert draft_lengths([doubtful, sure], rows=2, room=3) == [0, 3]


def test_the_longest_match_is_followed_and_a_loop_is_continued():
    tokens = [1, 2, 3, 4, 9, 3, 5, 1, 2, 3]
    drafter = Drafter([], tokens)
    assert drafter.chances(tokens, 2)
    assert drafter.draft(2) == [4, 9]
    tokens += [7, 8, 7, 8]
    assert drafter.chances(tokens, 5)
    assert drafter.draft(5) == [7, 8, 7, 8, 7]
