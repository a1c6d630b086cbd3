"""Sequences of integers that are stored as ranges."""

import pickle

import numpy as np
import pytest

from locograd._base.ranges import Ranges

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "values",
    [[], [0], [5, 5], [3, 2, 1, 7, 9], RANDOM.integers(-9, 9, 500), RANDOM.integers(-(1 << 61), 1 << 61, 500)],
    ids=["empty", "one", "twice", "short", "irregular", "huge"],
)
def test_ranges_give_back_their_values(values):
    ranges = pickle.loads(pickle.dumps(Ranges(values)))
    assert list(ranges) == list(values) and len(ranges) == len(values)


def test_a_stretch_of_any_length_takes_the_same_room():
    short, long = (len(pickle.dumps(Ranges(np.arange(7, stop, 3)))) for stop in (1000, 100_000))
    assert short == long
