"""`scatter_reduce` at its edges. test_scatter_reduce_peers compares it with PyTorch's."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same


def test_ties_share_the_gradient_with_no_element_that_is_left_out(anywhere):
    x, source = lg.zeros(3, requires_grad=True), lg.tensor([0, 0, -1, np.inf, 5], chunks=2, requires_grad=True)
    result = lg.scatter_reduce(x, 0, [0, 0, 0, 1], source, "amax", include_self=False)
    result.backward([1, 2, 3])
    for actual, expected in zip(
        lg.compute(result, x.grad, source.grad), [[0, np.inf, 0], [0, 0, 3], [0.5, 0.5, 0, 2, 0]], strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_in_place_and_with_nan():
    x = lg.ones(2, "float16")
    assert x.scatter_reduce_(0, [0, 1, 0], [np.nan, -3, 0], "amin") is x
    assert_same(x, np.array([np.nan, -3], "float16"))


def test_mistakes_are_named():
    x = lg.zeros((2, 2))
    with pytest.raises(ValueError, match="not 'max'"):
        x.scatter_reduce(0, [[0]], x, "max")
    with pytest.raises(lg.ShapeError, match=r"index \(1, 3\)"):
        x.scatter_reduce(0, [[0, 0, 0]], x, "sum")
    for index in (2, -1):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            x.scatter_reduce(0, [[index]], x, "sum").compute()
