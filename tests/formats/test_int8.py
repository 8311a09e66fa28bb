import ml_dtypes
import numpy as np
import pytest
from support import normal, pack

import tilewright as tw
from tilewright.formats import INT8
from tilewright.formats.int8 import GROUP, GROUP_NORM


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_packing_keeps_every_value(isa, dtype):
    matrix = (normal(192, 77) * 30).astype(dtype)
    np.testing.assert_array_equal(pack(matrix, isa).unpack(), matrix)


@pytest.mark.parametrize(
    "columns",
    [normal(50, 320), np.sign(normal(5, 64)), np.ones((2, 128), "f"), np.zeros((1, 64), "f")],
    ids=["normal", "signs", "ones", "zeros"],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_quantising_rounds_to_nearest_and_bounds_each_group(columns, compiled):
    if compiled:
        values, scales = tw.jit(lambda columns: INT8.quantize(tw, columns))(columns)
    else:
        values, scales = INT8.quantize(np, columns)
    assert values.dtype == np.int8
    assert (np.abs(values * scales - columns) <= 0.5001 * scales).all()
    groups = values.astype(float).reshape(len(values), GROUP, -1)
    assert np.linalg.norm(groups, axis=1).max() <= GROUP_NORM
