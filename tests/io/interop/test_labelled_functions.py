"""locograd's functions of DataArrays, and DataArrays around one's own tensors."""

import copy

import numpy as np
import pytest
import xarray as xr
from xarray.namedarray.parallelcompat import list_chunkmanagers

import locograd as lg
from locograd import nn
from locograd._io.interop.xarray_objects import register_with_xarray
from locograd.nn import functional as F
from tests.support import assert_same

A = xr.DataArray(np.random.default_rng(0).normal(size=(3, 3)), {"lat": [0, 30, 60], "lon": [1, 2, 3]})
B = A.copy(data=np.random.default_rng(1).normal(size=(3, 3)))
TURNED = B[::-1].T  # the same array to xarray

KEEPING = {
    "exp": (lambda a, b: lg.exp(a) - b, np.exp(A) - B),
    "subtract": (lambda a, b: lg.subtract(a, b), A - B),
    "broadcast": (lambda a, b: lg.multiply(a, b.sel(lon=1, drop=True)), A * B[:, 0].drop_vars("lon")),
    "inner join": (lambda a, b: lg.maximum(a[1:], b), np.maximum(A[1:], B)),
    "where": (lambda a, b: lg.where(a > 0, b, 0), xr.where(A > 0, B, 0)),
    "keyword": (lambda a, b: lg.clip(a, min=b), A.clip(min=B)),
    "activation": (lambda a, b: nn.ReLU()(a) - b, A.clip(min=0) - B),
    "softmax": (lambda a, b: F.softmax(a) - b, np.exp(A) / np.exp(A).sum("lon") - B),
    "cumsum": (lambda a, b: lg.cumsum(a, 0) - b, A.cumsum("lat") - B),
    "mean": (lambda a, b: lg.mean(a, 1) - lg.mean(b, axis=0), (A - B).mean("lon")),
    "named axis": (lambda a, b: lg.sum(a, "lat") - lg.sum(b, dim=["lat"]), (A - B).sum("lat")),
    "masked sum": (lambda a, b: lg.sum(a, 0, where=b > 0), A.where(B > 0).sum("lat")),
    "keepdims": (lambda a, b: lg.max(a, 1, keepdims=True), A.max("lon", keepdims=True)),
    "random": (lambda a, b: lg.random.normal(a, 0 * b), A),
    "loss": (lambda a, b: F.l1_loss(a, b, reduction="none"), abs(A - B)),
}


@pytest.mark.parametrize("given", [lambda a: a, lg.from_xarray], ids=["NumPy", "tensors"])
@pytest.mark.parametrize("name", KEEPING)
def test_functions_align_and_keep_labels(name, given):
    function, expected = KEEPING[name]
    found = function(given(A), given(TURNED))
    assert isinstance(found.data, lg.Tensor)
    xr.testing.assert_allclose(found.compute(), expected)


def test_arrays_are_aligned_before_they_are_joined_or_compared():
    for joined in (
        lg.stack([A, TURNED]),
        lg.tensor([A, TURNED]),
        lg.concatenate([A[:1], A[1:].T, B.T]).reshape(2, 3, 3),
    ):
        assert_same(joined, np.stack([A, B]))
    assert lg.array_equal(B, TURNED)
    assert_same(lg.map_blocks(lg.subtract, A, TURNED), (A - B).data)


def test_a_result_without_dimensions_is_a_tensor():
    field = lg.from_xarray(A, requires_grad=True)
    lg.sqrt(lg.sum(lg.square(field))).backward()
    assert_same(field.data.grad, (A / np.linalg.norm(A)).data)


def test_a_product_refuses_labels_that_disagree():
    with pytest.raises(lg.ShapeError, match="labels along 'lat' differ"):
        lg.matmul(TURNED, A)
    assert_same(lg.matmul(B.T, A), B.data.T @ A.data)


COPIES = {
    "copy": lambda a: a.copy(),
    "deepcopy": copy.deepcopy,
    "dataset": lambda a: a.to_dataset(name="v").copy(deep=True).v,
    "align": lambda a: xr.align(a, A)[0],
    "reindex": lambda a: a.reindex(lat=[0, 30, 60]),
    "reindex with gaps": lambda a: a.reindex(lat=[60, 45, 30, 0]),
    "sortby": lambda a: a.sortby("lat", ascending=False),
    "broadcast": lambda a: xr.broadcast(a, A)[0],
}


@pytest.mark.parametrize(
    "leaf", [lambda: lg.tensor(A.data, chunks=2, requires_grad=True), lambda: nn.Parameter(A.data)]
)
@pytest.mark.parametrize("name", COPIES)
def test_the_gradient_reaches_ones_own_tensor(name, leaf):
    list_chunkmanagers().pop("locograd", None)  # as in a program that never calls from_xarray
    register_with_xarray.cache_clear()
    w = leaf()
    (COPIES[name](xr.DataArray(w, A.coords)) * B).sum().data.backward()
    assert_same(w.grad, B.data.astype(w.dtype))


def test_a_deep_copy_of_a_leaf_or_of_its_owner_is_still_a_new_leaf():
    w = lg.tensor(A.data, requires_grad=True)
    alone, (held, labelled) = copy.deepcopy(w), copy.deepcopy([w, xr.DataArray(w)])
    (alone.sum() + labelled.data.sum()).backward()
    assert w.grad is None
    assert alone.grad.sum().item() == held.grad.sum().item() == 9


def test_a_labelled_mask_applies_to_a_batch_of_plain_arrays():
    batch = np.arange(18.0).reshape(2, 3, 3)
    assert_same(lg.where(A > 0, lg.tensor(batch), TURNED), np.where(A > 0, batch, B))
    assert_same(lg.multiply(A.expand_dims("time"), batch), A.values * batch)
