"""The kernels of `TakeAlong` and `ScatterAddAlong` give the very bits that NumPy does."""

import numpy as np
import pytest

from locograd._backends.namespace import HOST
from locograd._graph import Place
from locograd._kernels.cpu.along_axis import scatter_add_along, take_along
from locograd._ops.indexing.gather import ScatterAddAlong, TakeAlong


@pytest.mark.parametrize(
    ("axis", "shape", "dtype"),
    [
        (0, (300, 5), "float32"),
        (1, (3, 9), "float32"),
        (2, (2, 1, 4, 3), "int16"),
        (0, (1,), "float64"),
        (1, (0, 3), "f4"),
    ],
)
def test_with_broadcast_indices_strided_arrays_and_a_chunk_of_the_table(axis, shape, dtype):
    random, taken = np.random.default_rng(0), tuple((0, length) for length in shape)
    table = (*taken[:axis], (2, 6), *taken[axis + 1 :])
    indices = np.broadcast_to(random.integers(-1, 8, shape[: axis + 1] + (1,) * (len(shape) - axis - 1)), shape)
    x = np.asfortranarray(random.normal(0, 9, [stop - start for start, stop in table]).astype(dtype))[::-1]
    values = random.normal(0, 9, shape).astype(dtype)[..., ::-1]
    for op, kernel, place, array in [
        (TakeAlong(axis), take_along, Place(taken, (table, taken)), x),
        (ScatterAddAlong(axis, (2, 4, 2)), scatter_add_along, Place(table, (taken, taken)), values),
    ]:
        actual, expected = kernel(op, HOST, place, array, indices), op.forward(HOST, place, array, indices)
        assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())
