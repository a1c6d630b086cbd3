"""What a NumPy mask hides becomes NaN, or is refused."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same

MASKED, SEEN = np.ma.array([1, 1e20, 3], mask=[0, 1, 0]), np.array([1, np.nan, 3])
COUNTS = np.ma.array([1, 2, 3], mask=[0, 1, 0])


class InAFile:
    """Like a variable of netCDF4."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


def assigned():
    t = lg.zeros(3)
    t[:] = MASKED
    return t


def test_a_masked_value_is_nan(anywhere):
    assert_same(lg.tensor(MASKED, chunks=2), SEEN)
    assert_same(lg.tensor(MASKED, "float16"), SEEN.astype("float16"))
    assert_same(lg.tensor(MASKED.astype("float32")), SEEN.astype("float32"))
    assert MASKED.data[1] == 1e20


@pytest.mark.parametrize(
    "entrance",
    [
        lambda: lg.tensor(COUNTS),
        lambda: lg.tensor([[MASKED]])[0, 0],
        lambda: lg.tensor([1, np.ma.masked, 3]),
        lambda: lg.tensor(InAFile()),
        lambda: lg.zeros(3) + MASKED,
        lambda: np.multiply(MASKED, lg.ones(3)),
        lambda: lg.stack([MASKED])[0],
        lambda: lg.full(3, MASKED),
        lambda: lg.pad(lg.ones(1), (0, 1), constant_values=np.ma.masked)[[0, 1, 0]] * [1, 1, 3],
        lambda: lg.random.normal(MASKED, 0),
        lambda: lg.grad(lambda x: (x * x).sum() / 2)(MASKED),
        lambda: next(iter(lg.DataLoader(MASKED, batch_size=3)))[0],
        assigned,
    ],
)
def test_at_every_entrance(entrance):
    assert_same(entrance(), SEEN)


@pytest.mark.parametrize(
    "call",
    [
        lambda: lg.tensor(COUNTS, "int64"),
        lambda: lg.arange(5)[COUNTS],
        lambda: lg.arange(3)[COUNTS > 1],
        lambda: lg.where(COUNTS > 1, 1, 0),
        lambda: lg.repeat(lg.ones(3), COUNTS),
        lambda: lg.random.integers(COUNTS),
    ],
)
def test_where_nan_cannot_stand_for_it_a_mask_is_refused(call):
    with pytest.raises(TypeError, match=r"masked values.*filled\(\)"):
        call()


def test_an_imaginary_part_in_a_list_is_not_dropped_either():
    with pytest.raises(TypeError, match="complex128"):
        lg.tensor([np.array([1 + 2j])], "float64")


def test_a_mask_that_hides_nothing_changes_nothing():
    assert_same(lg.tensor(np.ma.array([1, 2], mask=[0, 0])), [1, 2])
