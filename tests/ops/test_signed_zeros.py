"""The sign of a zero, which shows in a quotient, does not depend on the chunks."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same

FUNCTIONS = {
    "take": lambda m, x: x[np.array([1, 0])],
    "take_along_axis": lambda m, x: m.take_along_axis(x, np.array([[1, 0], [0, 1]]), 0),
    "points": lambda m, x: x[[1, 0], [0, 0]],
    "product": lambda m, x: x[:1] @ x[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(divide="ignore")
def test_the_sign_of_a_zero_is_numpys(name):
    x = np.array([[-0.0, 0.0], [1.0, -1.0]])
    for chunks in (1, 2):
        assert_same(1 / FUNCTIONS[name](lg, lg.tensor(x, chunks=chunks)), 1 / FUNCTIONS[name](np, x))
