"""The balancer of experts, and the model of scaling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.distributed import Link, StepTimes, balance, predict


@given(st.lists(st.integers(0, 10**4), min_size=1, max_size=40), st.integers(1, 9), st.data())
def test_every_row_goes_to_one_rank_that_holds_its_expert(loads, ranks, data):
    holdings = balance.place(np.array(loads), ranks)
    assert set(holdings.ravel()) == set(range(len(loads)))
    assert all(len(set(own)) == balance.slot_count(len(loads), ranks) for own in holdings)
    choices = np.array(data.draw(st.lists(st.integers(0, len(loads) - 1), max_size=99)), int)
    shares = balance.deal(np.bincount(choices, minlength=len(loads)), holdings)
    assert all(
        e in holdings[r] for e, r in zip(choices, balance.takers(choices, shares), strict=True)
    )


@pytest.mark.parametrize(("experts", "ranks"), [(8, 2), (8, 4), (64, 8), (128, 16), (256, 32)])
def test_a_skewed_load_is_levelled_within_a_tenth(experts, ranks):
    random = np.random.default_rng(0)
    chances = random.permutation(1 / np.arange(1, experts + 1))
    before, after = random.multinomial(200 * experts, chances / chances.sum(), 2)
    assert balance.imbalance(after, balance.place(before, ranks)) < 1.1


def test_the_simulation_against_cases_worked_by_hand():
    times, link = StepTimes([(2.0, 100), (3.0, 300)], update=0.4), Link(0.01, 100)
    assert predict(times, link, 1) == pytest.approx((3.4, 1))
    # The first bucket is back at 3.02, and the second 3.02 later. Its update takes 0.3.
    assert predict(times, link, 2).seconds == pytest.approx(6.34)
    assert predict(times, link._replace(overlaps=False), 2).seconds == pytest.approx(7.44)
    assert link.all_reduce(100, 1024) == pytest.approx(2.2)  # by trees: a ring would take 22 s
    assert (
        predict(times, link, 64, batch=50).efficiency > 0.95 > predict(times, link, 64).efficiency
    )
    assert predict(times._replace(jitter=0.02), Link(0, 1e30), 1000).seconds == pytest.approx(
        3.594, 1e-3
    )
