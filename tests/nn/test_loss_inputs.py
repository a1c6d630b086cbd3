"""How losses pair inputs with targets, and what they make of infinite logits."""

import numpy as np
import pytest
import xarray as xr

import locograd as lg
from locograd import nn
from locograd.nn import functional as F
from tests.support import assert_same

REGRESSION = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss]
P, Q = (
    xr.DataArray(values, {"y": [0, 1, 2], "x": [5, 6, 7]})
    for values in np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 3))
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", REGRESSION)
def test_a_column_and_a_vector_are_n_pairs(loss):
    x, y = lg.tensor([1.0, 2.0, 4.0], chunks=2), np.array([1.0, 3.0, 0.0])
    assert_same(loss(x[:, None], y), loss(x, y).compute())
    assert_same(loss(x, y[:, None], reduction="none"), loss(x, y, reduction="none").compute())
    assert_same(loss(x, 2.0), loss(x, np.full(3, 2.0)).compute())
    for input, target in [((3, 1), (1, 4)), ((3, 3), (3,)), ((3, 1), (3, 2)), ((), (3,))]:
        with pytest.raises(lg.ShapeError, match="broadcast_to"):
            loss(lg.ones(input), lg.ones(target))


@pytest.mark.parametrize(
    "loss",
    [*REGRESSION, nn.MSELoss(), F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div, F.cross_entropy],
)
def test_labelled_arrays_are_aligned_by_name_and_label(loss):
    expected = loss(P.data, Q.data).compute()
    assert_same(loss(P, Q.T), expected)
    assert_same(loss(lg.from_xarray(P), lg.from_xarray(Q[::-1].T)), expected)
    with pytest.raises(lg.ShapeError, match="different labels along 'x'"):
        loss(P, Q.assign_coords(x=[5, 6, 8]))
    with pytest.raises(lg.ShapeError, match="do not pair up"):
        loss(P, Q.rename(x="z"))


def test_labelled_weights_and_classes_are_aligned():
    by_row, labels = Q[::-1, 0], xr.DataArray([2, 0, 1], {"y": [2, 1, 0]})
    assert_same(F.mse_loss(P, Q, weight=by_row), ((P - Q) ** 2).weighted(by_row).mean().data)
    assert_same(nn.CrossEntropyLoss(Q[0, ::-1])(P, labels), F.cross_entropy(P.data, [1, 0, 2], Q.data[0]).compute())
    assert_same(nn.BCELoss(by_row)(P, Q), F.binary_cross_entropy(P.data, Q.data, Q.data[:, :1]).compute())
    for loss in (F.cross_entropy, F.nll_loss):
        expected = loss(P.data, [1, 0, 2], Q.data[0], reduction="none").compute()
        found = loss(P, labels, Q[0, ::-1], reduction="none")
        xr.testing.assert_allclose(found.compute(), xr.DataArray(expected, {"y": P.y}))
        with pytest.raises(lg.ShapeError, match="second of the input's dimensions"):
            loss(P.T, labels)


def test_a_class_that_is_ruled_out_costs_nothing_if_its_label_is_zero(anywhere):
    logits = lg.tensor([[0, -np.inf]], chunks=1, requires_grad=True)
    loss = F.cross_entropy(logits, [[1.0, 0.0]])
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (0, [[0, 0]])
    assert F.cross_entropy(logits, [[0.5, 0.5]]).item() == np.inf
    assert F.cross_entropy(logits, [[0.5, 0.5]], [1.0, 0.0]).item() == 0
    assert F.cross_entropy(logits, [1], [1.0, 0.0], reduction="sum").item() == 0


def test_a_soft_label_of_zero_still_has_its_gradient():
    assert_same(lg.grad(lambda p: F.cross_entropy([[0.0, 0.0]], p))(np.array([[1.0, 0.0]])), np.log([[2.0, 2.0]]))


@pytest.mark.parametrize("pos_weight", [None, 2.0])
def test_infinite_logits_give_the_limit_of_the_binary_loss(pos_weight):
    x = lg.tensor([np.inf, -np.inf, np.inf, -np.inf, 0], requires_grad=True)
    losses = F.binary_cross_entropy_with_logits(x, [1, 0, 0, 1, 0], reduction="none", pos_weight=pos_weight)
    losses.sum().backward()
    assert_same(losses, [0, 0, np.inf, np.inf, np.log(2)])
    assert_same(x.grad, [0, 0, 1, -(pos_weight or 1), 0.5])


def test_a_weight_of_zero_leaves_out_a_missing_target():
    value, slope = lg.value_and_grad(lambda x: F.mse_loss(x, [3, np.nan], weight=[1, 0]))(np.ones(2))
    assert (value.item(), slope.tolist()) == (4, [-4, 0])
