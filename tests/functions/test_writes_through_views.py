"""What NumPy gives as a view passes its changes on to the original, and what it copies does not."""

import numpy as np
import pytest
import xarray as xr

import locograd as lg
from tests.support import assert_same

X = np.arange(24.0).reshape(2, 3, 4)

VIEWS = {
    "row": lambda t: t[1],
    "slices": lambda t: t[:, ::-2, None, 1:],
    "row of a row": lambda t: t[1][2],
    "element with an ellipsis": lambda t: t[1, 2, 3, ...],
    "row at an argmax": lambda t: t[t[:, 0, 0].argmax()],
    "reshape": lambda t: t.reshape(-1),
    "reshape of a row": lambda t: t[1].reshape(2, 6)[:, 1],
    "ravel": lambda t: t.ravel()[5:],
    "T": lambda t: t.T[0],
    "mT": lambda t: t.mT[0],
    "transpose": lambda t: t.transpose(1, 2, 0)[1],
    "moveaxis": lambda t: np.moveaxis(t, 0, 2)[1],
    "swapaxes": lambda t: t.swapaxes(0, 1)[2],
    "squeeze": lambda t: t[:1].squeeze(),
    "expand_dims": lambda t: np.expand_dims(t, 1)[0],
    "flip": lambda t: np.flip(t, (0, 2))[0, :, :2],
    "split": lambda t: np.split(t, 2, axis=2)[1],
    "real": lambda t: np.real(t.real)[0],
    "reshape of a strided part": lambda t: t[:, :, ::2].reshape(-1),
}
COPIES = {
    "element": lambda t: t[0, 0, 1],
    "reshape that cannot share": lambda t: t.T.reshape(-1),
    "part of that": lambda t: t.T.reshape(-1)[2:],
    "ravel of a strided part": lambda t: t[0, 0, ::2].ravel(),
    "flatten": lambda t: t.flatten(),
    "copy": lambda t: t[0].copy(),
    "list of rows": lambda t: t[[0]],
    "astype": lambda t: t.astype(float),
    "roll": lambda t: np.roll(t, 0),
    "tile": lambda t: np.tile(t, 1),
    "repeat": lambda t: np.repeat(t, 1),
    "stack": lambda t: np.stack([t]),
    "concatenate": lambda t: np.concatenate([t], axis=None),
    "take": lambda t: np.take(t, 0, axis=0),
    "einsum that sums": lambda t: np.einsum("ijk->ij", t),
    "pad": lambda t: np.pad(t, 0),
    "meshgrid": lambda t: np.meshgrid(t[0, 0], t[1, 0], sparse=True)[0],
    "dense meshgrid": lambda t: np.meshgrid(t[0, 0], t[1, 0])[0],
}


def test_changing_each_row_changes_the_tensor(anywhere):
    t = lg.tensor(X, chunks=2)
    for row in t:
        row += 1
    assert_same(t, X + 1)


def test_assigning_to_a_reshaped_tensor_changes_the_original(anywhere):
    t = lg.zeros((2, 2), "int32", chunks=1)
    flat = t.reshape(-1)
    flat[0] = 1
    assert_same(t, np.int32([[1, 0], [0, 0]]))
    assert (flat.tolist(), t.chunks) == ([1, 0, 0, 0], ((1, 1), (1, 1)))


@pytest.mark.parametrize("name", [*VIEWS, *COPIES])
def test_changes_reach_the_original_exactly_where_they_do_in_numpy(name):
    def changed(t):
        part = (VIEWS | COPIES)[name](t)
        part *= -2
        if part.ndim:
            part[-1] = 100
            part.sort()
        return t, part

    expected = changed(X.copy())
    assert np.array_equal(expected[0], X) == (name in COPIES)
    for found, wanted in zip(changed(lg.tensor(X, chunks=2)), expected, strict=True):
        assert_same(found, wanted)


def test_no_write_undoes_another():
    def changed(t):
        first, second, flat = t[0], t[1], t.reshape(-1)
        piece = flat[2:]
        first += 1
        t[1, 0] = -1
        second *= 2
        piece[0] = 50
        t[0][1] += 5
        t[0, 0, 0] += 1
        flat[1] = 7
        return t

    assert_same(changed(lg.tensor(X, chunks=2)), changed(X.copy()))


def test_a_view_in_between_changes_too_even_if_the_first_tensor_is_gone():
    t = lg.arange(6).reshape(2, 3)
    for row in t:
        row[1:] *= 10
    assert t.tolist() == [[0, 10, 20], [3, 40, 50]]


@pytest.mark.parametrize(
    "take",
    [
        lambda t: lg.broadcast_to(t, (2, 2, 2))[0],
        lambda t: t.expand(2, -1, -1),
        lambda t: t.diagonal(),
        lambda t: lg.diag(t),
        lambda t: lg.einsum("ii->i", t),
        lambda t: lg.sliding_window_view(t, 1, 0),
    ],
)
def test_a_read_only_view_refuses(take):
    t = lg.ones((2, 2))
    view = take(t)
    with pytest.raises(TypeError, match="read-only"):
        view += 1
    own = view.copy()
    own += 1
    assert (t.max().item(), view.max().item(), own.max().item()) == (1, 1, 2)


def test_gradients_pass_through_a_write_to_a_view():
    def f(x, a):
        y = x * 1
        for row in y:
            row *= a
        y.T[0] = a**2
        return y.sum()

    in_x, in_a = lg.grad(f, (0, 1))(np.ones((2, 3)), 3.0)
    assert (in_x.tolist(), in_a.item()) == ([[0, 3, 3]] * 2, 4 + 12)


def test_a_leaf_changes_through_a_view_only_without_gradients():
    w = lg.ones((2, 2), requires_grad=True)
    row, kept = w[0], w.data
    with pytest.raises(lg.LocogradError, match="no_grad"):
        row += 1
    assert row.tolist() == [1, 1]
    with lg.no_grad():
        row += 1
    other = w.data[1]
    other -= 1
    kept[1, 1] = 5
    w.data *= 2
    (w * w).sum().backward()
    assert w.is_leaf
    assert w.grad.tolist() == [[8, 8], [0, 20]]


def test_a_detached_leaf_refuses_a_write_that_pytorch_would_pass_on():
    w = lg.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"detach\(copy=True\)"):
        w.detach()[0] = 0
    own = w.detach(copy=True)
    own[0] = 0
    assert (w.tolist(), own.tolist()) == ([1, 1], [0, 1])


def test_a_view_that_became_a_leaf_is_on_its_own():
    data = lg.ones((2, 2))
    w = data[0].requires_grad_()
    with lg.no_grad():
        w -= 1
    assert (w.tolist(), data.sum().item()) == ([0, 0], 4)


def test_a_result_that_is_changed_behind_autograds_back_keeps_its_gradient():
    w = lg.tensor([0.2, 0.7], requires_grad=True)
    y = 3 * w
    y.data = lg.round(y.data)
    y.data[0] += 1
    with lg.no_grad():
        y[1] = 5
    (y * y).sum().backward()
    assert (y.tolist(), w.grad.tolist()) == ([2, 5], [12, 30])


def test_xarrays_views_write_through():
    array = xr.DataArray(lg.zeros((2, 2)), {"y": [10, 20]}, ("y", "x"))
    array.sel(y=20)[0] = 3
    array.T[1, 0] = 4
    assert array.data.tolist() == [[0, 4], [3, 0]]


@pytest.mark.parametrize("take", [lambda w: w.reshape(-1), lambda w: w.data, lambda w: w.data.T[0]])
def test_a_view_from_before_a_step_does_not_wipe_the_parameter(take):
    w = lg.nn.Parameter(np.ones((2, 2)))
    old = take(w)
    w.sum().backward()
    lg.optim.SGD([w], lr=0.25).step()
    with lg.no_grad():
        with pytest.raises(TypeError, match="out of date"):
            old -= take(w)
        with pytest.raises(TypeError, match="out of date"):
            old[0] += 1
        change = old.copy()
        change -= take(w)
    assert_same(w, np.full((2, 2), 0.75, "float32"))
    assert change.min().item() == 0.25


def test_a_view_stays_up_to_date_through_its_own_changes_and_those_of_other_parts():
    def changed(t):
        flat, rows = t.reshape(-1), list(t)
        for row in rows:
            row -= row.mean()
            t[0, 0, 0] = 3
        flat += 1
        flat[:] *= 2
        flat[1] += 1
        t += 1
        flat[2] = 0
        flat[3] += 1
        return t

    assert_same(changed(lg.tensor(X, chunks=2)), changed(X.copy()))
