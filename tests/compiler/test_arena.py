import itertools

from hypothesis import given
from hypothesis import strategies as st

from tilewright.compiler.arena import ALIGNMENT, bucket, place
from tilewright.compiler.plan import make_plan
from tilewright.ir.graph import Graph, Node, apply
from tilewright.ir.types import Type


def matrix(*shape):
    return Node("input", (), Type(shape, "float32"), {"name": "x"})


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(1, 70)),
        min_size=1,
        max_size=25,
    ),
    st.integers(0, 40),
)
def test_buffers_alive_together_never_overlap(recipe, rows):
    inputs = [matrix("m", 5)]
    values = inputs[:]
    for first, second, width in recipe:
        joined = apply("concat", values[first % len(values)], values[-1 - second % 2 % len(values)])
        inputs.append(matrix(joined.type.shape[1], width))
        values.append(apply("matmul", joined, inputs[-1]))
    plan = make_plan(Graph(tuple(inputs), (values[-1],)))
    workspaces = [100 * index for index in range(len(plan.kernels))]
    placement = place(plan, {"m": rows}, workspaces)

    for now, kernel in enumerate(plan.kernels):
        written = {earlier.root for earlier in plan.kernels[: now + 1]}
        needed = {kernel.root, *(node for later in plan.kernels[now:] for node in later.reads)}
        sizes = {
            node: node.type.byte_count({"m": rows})
            for node in written & needed & set(placement.offsets)
        }
        sizes[kernel] = workspaces[now]
        spans = sorted((placement.offsets[owner], size) for owner, size in sizes.items() if size)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        assert all(
            start % ALIGNMENT == 0 and start + size <= placement.byte_count for start, size in spans
        )


def test_a_chain_needs_two_buffers_however_long_it_is():
    x = value = matrix("m", 16)
    w = matrix(16, 16)
    for _ in range(50):
        value = apply("matmul", value, w)
    plan = make_plan(Graph((x, w), (value,)))
    assert place(plan, {"m": 100}, [0] * 50).byte_count == 2 * 100 * 16 * 4


def test_buckets_are_few_and_waste_little():
    assert all(size <= bucket(size) <= 1.25 * size for size in range(5000))
    assert len({bucket(size) for size in range(5000)}) < 50
