from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.engine.requests import Completion
from tilewright.engine.sampling import Sampling
from tilewright.engine.scheduler import Scheduler


def request(prompt_length, max_length):
    return Completion([0] * prompt_length, Sampling(), max_length)


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        if chunk.end == len(chunk.request.tokens):
            chunk.request.tokens.append(0)
    return chunks


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.integers(1, 8), st.integers(2, 5), st.integers(1, 12))
def test_no_page_leaks_and_the_oldest_request_always_advances(data, pages, page_size, budget):
    scheduler = Scheduler(pages, page_size, budget)
    lengths = st.lists(st.integers(1, pages * page_size), min_size=2, max_size=2, unique=True)
    arrivals = [request(*sorted(pair)) for pair in data.draw(st.lists(lengths, max_size=12))]
    live, contents = [], {}

    while arrivals or live:
        if arrivals and (not live or data.draw(st.booleans())):
            live.append(arrivals.pop())
            scheduler.submit(live[-1])
        if len(live) > 1 and data.draw(st.integers(0, 15)) == 15:
            live.pop(data.draw(st.integers(0, len(live) - 1))).cancel()

        chunks = step(scheduler)
        assert chunks[0].request is live[0]
        assert 0 < sum(chunk.end - chunk.start for chunk in chunks) <= budget
        held = [page for chunk in chunks for page in chunk.tables[0]]
        assert len(held) == len(set(held)) == scheduler.pool.in_use
        for chunk in chunks:
            owner, start, end, (table,) = chunk.request, chunk.start, chunk.end, chunk.tables
            assert owner in live
            for position in range(end):
                slot = table[position // page_size], position % page_size
                if position >= start:
                    contents[slot] = owner, position
                assert contents[slot] == (owner, position)
        live = [one for one in live if not one.finished]

    scheduler.retire()
    assert scheduler.pool.in_use == 0


def test_a_long_prompt_goes_in_chunks_beside_a_running_decode():
    scheduler = Scheduler(100, 4, max_step_tokens=8)
    scheduler.submit(request(2, 50))
    step(scheduler)
    scheduler.submit(request(16, 50))
    sizes = [[chunk.end - chunk.start for chunk in step(scheduler)] for _ in range(4)]
    assert sizes == [[1, 7], [1, 7], [1, 2], [1, 1]]


def test_a_pipeline_shares_the_requests_out_and_skips_those_that_are_away():
    scheduler = Scheduler(100, 4, max_step_tokens=64, depth=2)
    for each in (requests := [request(2, 50) for _ in range(5)]):
        scheduler.submit(each)
    for expected in requests[:3], requests[3:], []:
        assert [chunk.request for chunk in scheduler.schedule()] == expected
        scheduler.away.update(expected)


def test_the_youngest_is_preempted_and_later_recomputed():
    scheduler = Scheduler(4, 4, max_step_tokens=64)
    old, young = request(2, 16), request(2, 16)
    scheduler.submit(old)
    scheduler.submit(young)
    fresh_starts = []
    while chunks := step(scheduler):
        fresh_starts += [(chunk.request, chunk.end) for chunk in chunks if chunk.start == 0]
    assert fresh_starts == [(old, 2), (young, 2), (young, 9)]
