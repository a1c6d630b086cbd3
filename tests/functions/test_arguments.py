"""The less usual arguments mean what they do in NumPy, and wrong ones are refused when they are recorded."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same, chunked_at_random

CALLS = {
    "round to places": lambda m, x: m.round(x * 10, 1) + m.round(x * 100, -1),
    "round integers": lambda m, x: m.round((x * 100).astype("int16"), -1),
    "clip by keyword": lambda m, x: m.clip(x.astype("int8"), max=0.5),
    "nan_to_num": lambda m, x: m.nan_to_num(m.where(x > 0, np.inf, m.where(x < -1, np.nan, x)), nan=7),
    "isclose": lambda m, x: m.isclose(m.where(x > 1, np.nan, x), m.where(x > 0, np.nan, x + 0.1), 0.1, equal_nan=True),
    "max with initial": lambda m, x: m.max(x, 0, where=x < 0, initial=-9),
    "min of nothing": lambda m, x: m.min(x[:0], 0, initial=3),
    "mean where": lambda m, x: m.mean(x, where=x > 0) + m.std(x, correction=1, where=x > 0),
    "integer mean": lambda m, x: m.mean(x * 9, 0, "int32"),
    "cumsum dtype": lambda m, x: m.cumsum(x > 0, 1, "uint8"),
    "cumsum of a scalar": lambda m, x: m.cumsum(x[0, 0]),
    "argmax keeping axes": lambda m, x: m.argmax(x, keepdims=True),
    "argmax of a scalar": lambda m, x: m.argmax(x[0, 0]),
    "dot with a scalar": lambda m, x: m.dot(x, x[0, 0]),
    "tensordot": lambda m, x: m.tensordot(x, x.T, 1) + m.tensordot(x, x) + m.tensordot(x[:, 0], x[:, 1], 0),
    "einsum implicit": lambda m, x: m.einsum("ba, Ca", x, x[:2]),
    "einsum sublists": lambda m, x: m.einsum(x, [0, ...], x, [1, ...], [..., 1, 0]),
    "einsum broadcast": lambda m, x: m.einsum("ij,ij,->j", x, x[:1], 2.0),
    "einsum bool": lambda m, x: m.einsum("ij,kj->k", x > 1, x > 0),
    "einsum triple": lambda m, x: m.einsum("iii->i", m.stack([x[:, :4]] * 4)),
    "array_split": lambda m, x: m.array_split(x, 4, 1)[1],
    "concatenate dtype": lambda m, x: m.concatenate([x, x], None, dtype="float32"),
    "hstack and vstack": lambda m, x: m.hstack([m.vstack([x, x[0]]), m.hstack([x[:, 0], 1])[:, None]]),
    "meshgrid": lambda m, x: m.stack(m.meshgrid(x[0], x[:, 0], [1.0])) + m.meshgrid(x[0], 1, indexing="ij")[0],
    "diag": lambda m, x: m.diag(m.diag(x, 1), -2) + m.diag(x[0, 1:], 1),
    "allclose": lambda m, x: m.stack([m.allclose(x, x + 1e-9), m.allclose(x, x + 1e-3)]),
    "array_equal": lambda m, x: m.stack([m.array_equal(x, x), m.array_equal(x, x[0]), m.array_equal(x, -x)]),
    "nanmax with initial": lambda m, x: m.nanmax(m.where(x > 0, np.nan, x), 0, initial=-1),
    "nanstd with correction": lambda m, x: m.nanstd(m.where(x > 1, np.nan, x), correction=1),
    "broadcast_arrays": lambda m, x: m.broadcast_arrays(x[0], x[:, :1])[1],
    "roll twice on an axis": lambda m, x: m.roll(x, (1, 2), 1) + m.roll(x, np.int64(3), (0, 1)),
    "diff of bool": lambda m, x: m.diff(x > 0, append=x[:, :2] > 1),
    "diff too often": lambda m, x: m.diff(x, 9),
    "pad values": lambda m, x: m.pad(x, 2, constant_values=((1, 2), (3, 4))),
    "pad ramp of integers": lambda m, x: m.pad((x * 9).astype(int), (3, 2), "linear_ramp", end_values=(5, -4)),
    "pad mean of integers": lambda m, x: m.pad((x * 9).astype(int), [[1], [2]], "mean", stat_length=(2, 3)),
    "pad odd": lambda m, x: m.pad(x, (3, 14), "symmetric", reflect_type="odd"),
    "pad one row": lambda m, x: m.pad(x[:1], 3, "reflect"),
    "pad nothing": lambda m, x: m.pad(x[:0], 1),
    "tile to nothing": lambda m, x: m.tile(x, (0, 2)),
    "diagonal outside": lambda m, x: m.diagonal(x, 9),
    "take modes": lambda m, x: m.take(x, [[-30, 7, 99]], mode="wrap") + m.take(x, [-3, 7, 99], mode="clip"),
    "take nothing": lambda m, x: x.take([], 1),
    "index by range and tuple": lambda m, x: x[range(2), (1, 3)],
    "index by a list of bool": lambda m, x: x[[True, False, True, True]],
    "index by bytes": lambda m, x: m.tile(x, 60)[:, np.int8([-1, 100])],
    "sort flat": lambda m, x: m.sort(x, None),
    "linspace": lambda m, x: m.linspace(x, 1, 4, False, axis=-1),
    "linspace of integers": lambda m, x: m.linspace(-3, 4, 5, dtype=int),
    "linspace of one": lambda m, x: m.linspace(2, 3, 1) + m.linspace(0, 1, 5, retstep=True)[1],
    "like with a shape": lambda m, x: m.ones_like(x, "int8", shape=(2, 3)),
    "divmod": lambda m, x: m.stack([*divmod(x, 0.3), *divmod(2, x)]),
    "methods": lambda m, x: x.conj().real.flatten().repeat(2).round(2).argsort(kind="stable") + x.imag.trace(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_numpy_does(name):
    random = np.random.default_rng(0)
    array = random.standard_normal((4, 6))
    for x in (lg.tensor(array), chunked_at_random(random, array), lg.tensor(array, chunks=(3, 2))):
        assert_same(CALLS[name](lg, x), CALLS[name](np, array))


def assign(x, index, value):
    x[index] = value


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: x[4], IndexError, r"index 4 .* axis 0 of shape \(4, 6\)"),
        (lambda x: x[:, [0, -7]], IndexError, r"index -7 .* axis 1 of shape \(4, 6\)"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[..., ...], IndexError, "only one"),
        (lambda x: x[0.5], IndexError, "not float64"),
        (lambda x: x["a"], IndexError, "not str"),
        (lambda x: x[x], IndexError, "not float64"),
        (lambda x: x[:0.5], TypeError, "integers"),
        (lambda x: x[::0], ValueError, "zero"),
        (lambda x: x[x[0] > 0], IndexError, r"mask of shape \(6,\) .* \(4, 6\)"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\)"),
        (lambda x: assign(x, 0, np.ones(5)), ValueError, r"\(5,\) .* \(6,\)"),
        (lambda x: assign(x, [0, 9], 1), IndexError, "index 9"),
        (lambda x: assign(x, x > 0, np.ones(5)), ValueError, r"\(5,\) .* \(24,\)"),
        (lambda x: lg.take_along_axis(x, [0], 0), ValueError, r"\(4, 6\) and \(1,\)"),
        (lambda x: lg.scatter_add(x, [0], np.ones(5)), ValueError, r"\(5,\)"),
        (lambda x: lg.dot(x, x), ValueError, r"\(4, 6\) and \(4, 6\)"),
        (lambda x: lg.einsum("ij,jk", x, x), ValueError, r"\(4, 6\) and \(4, 6\) .* 6 != 4"),
        (lambda x: lg.einsum("ii", x), ValueError, "4 != 6"),
        (lambda x: lg.einsum("i", x), ValueError, "number of axes"),
        (lambda x: lg.einsum("ij->k", x), ValueError, "no operand has"),
        (lambda x: lg.einsum("i.j", x), ValueError, "not letters"),
        (lambda x: lg.split(x, 3), ValueError, r"\(4, 6\) does not divide"),
        (lambda x: lg.moveaxis(x, 0, 2), IndexError, "axis 2"),
        (lambda x: lg.roll(x, (1, 2, 3), (0, 1)), ValueError, "3 shifts"),
        (lambda x: lg.pad(x, -1), ValueError, "negative"),
        (lambda x: lg.pad(x, 0.5), TypeError, "integers"),
        (lambda x: lg.pad(x, (1, 2, 3)), ValueError, r"\(4, 6\)"),
        (lambda x: lg.pad(x, 1, "median"), ValueError, "median"),
        (lambda x: lg.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
        (lambda x: lg.pad(x[:0], 1, "wrap"), ValueError, "empty axis 0"),
        (lambda x: lg.sliding_window_view(x, 5, 0), ValueError, r"larger than shape \(4, 6\)"),
        (lambda x: lg.repeat(x, [1, 2], 0), ValueError, r"\(2,\)"),
        (lambda x: lg.topk(x, 7), ValueError, r"\(4, 6\)"),
        (lambda x: x[:0].argmax(), ValueError, "no elements"),
        (lambda x: x.max(where=x > 0), ValueError, "initial"),
        (lambda x: x.shrink((0, 5), (0, 1)), ValueError, r"\(4, 6\)"),
        (lambda x: lg.layer_slice(x, x[:2], np.s_[1:3, :]), ValueError, "does not cover"),
        (lambda x: x.astype(int) ** -1, ValueError, "negative power"),
        (lambda x: x.astype("float32", casting="safe"), TypeError, "safe"),
        (lambda x: x // 1j, TypeError, "complex"),
        (lambda x: x.astype("m8[s]"), TypeError, "timedelta64"),
        (lambda x: assign(x, 0, np.ones(6, complex)), TypeError, "complex128"),
        (lambda x: assign(x, 0, 1j), TypeError, "complex"),
    ],
)
def test_a_wrong_call_is_refused_at_once(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(lg.ones((4, 6), chunks=3))
    assert isinstance(caught.value, lg.LocogradError)


def test_a_tensor_of_indices_is_checked_when_it_is_computed(anywhere):
    taken = lg.ones((4, 6), chunks=3)[lg.tensor([0, 2]) * 2, 1]
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        taken.compute()
