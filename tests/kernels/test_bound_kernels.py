"""A fused kernel that is called again at one place reads its shifted inputs by offsets, with NumPy's results."""

import numpy as np
import pytest

import locograd as lg


def shifted(xp, x, y):
    return xp.roll(x, 1, 0) * xp.roll(y, -2, 1) + xp.pad(y[1:], ((1, 0), (0, 0)))


def test_the_sources_may_be_one_array_at_first_and_lie_otherwise_later(tune):
    tune(compiled=True)
    x, y = np.random.default_rng(0).normal(size=(2, 6, 21))
    f, same = lg.jit(lambda a, b: shifted(lg, a, b)), lg.tensor(x)
    turned = lg.jit(lg.transpose)(y.T.copy())
    for a, b in (same, same.detach()), (same, lg.tensor(y)), (same, turned), (lg.tensor(y), same):
        np.testing.assert_array_equal(f(a, b).compute(), shifted(np, a.compute(), b.compute()))


def test_the_start_of_a_padding_may_change_from_call_to_call(tune):
    tune(compiled=True)
    x = np.arange(40.0).reshape(4, 10)
    for start in 0, 0, 0, 2, 1, 2:
        found = (lg.pad(lg.tensor(x), ((start, 2 - start), (0, 0))) * 2 + 1).compute()
        np.testing.assert_array_equal(found, np.pad(x, ((start, 2 - start), (0, 0))) * 2 + 1)


@pytest.mark.parametrize("length", [3, 9, 15, 23])
def test_a_last_vector_that_overlaps_adds_each_element_once(tune, length):
    tune(compiled=True)
    x = np.arange(5.0 * length).reshape(5, length)
    doubled = 2 * lg.tensor(x)
    for found, expected in zip(lg.compute(doubled, doubled.sum(0)), (2 * x, 2 * x.sum(0)), strict=True):
        np.testing.assert_array_equal(found, expected)
