from itertools import islice

import numpy as np
import pytest

from tilewright.engine.logits import BLOCK, Logits, block_peaks, ranked

VOCABULARIES = [12, 8 * BLOCK, 20 * BLOCK + 81]


def random_logits(rows, vocabulary):
    return np.random.default_rng(0).standard_normal((rows, vocabulary), np.float32) * 5 - 100


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("banned", [0, 5])
def test_the_best_are_those_of_a_full_sort(vocabulary, banned):
    values, offsets = random_logits(3, vocabulary), [0.5, -1.0, 0.0]
    values[0, -1] = values[1, 0] = -70  # the edges of the short block
    peaks = block_peaks(values)
    values.ravel()[np.argsort(-values, axis=None)[2 : 2 + banned]] = -np.inf
    totals = values + np.array(offsets)[:, None]
    order = np.argsort(-totals, axis=None, kind="stable")[: min(100, values.size - banned)]
    expected = [(totals.flat[index], *divmod(index, vocabulary)) for index in order]
    assert list(islice(ranked(values, peaks, offsets), 100)) == expected


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_log_probabilities_are_right_and_their_bits_do_not_depend_on_company(vocabulary):
    values = random_logits(37, vocabulary)
    together = Logits(values)
    for index, row in enumerate(values.astype(float)):
        expected = row - np.logaddexp.reduce(row)
        top = together.likeliest(index, 5)
        assert list(top) == np.argsort(-row)[:5].tolist()
        np.testing.assert_allclose(list(top.values()), expected[list(top)], atol=1e-6)
        assert together.logprob(index, 3) == pytest.approx(expected[3], abs=1e-6)
        assert Logits(values[index : index + 1]).likeliest(0, 5) == top
