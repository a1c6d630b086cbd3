"""Products, convolutions and attention in half types and TF32: by cuBLAS and cuDNN, and without cuDNN."""

from functools import partial

import dask.config
import numpy as np
import pytest

import locograd as lg
from locograd._base.dtypes import bfloat16
from locograd._kernels.cuda import namespace_for
from locograd._ops.linalg.tensor_cores import OnTensorCores
from locograd.nn import functional as F
from tests.support import assert_same

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC

TOLERANCES = {"float64": 1e-12, "float32": 5e-6, "float16": 3e-3, "bfloat16": 2e-2}  # of the largest value
halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def check(function, shapes, dtype, chunks=-1, spoil=None):
    """The value and its gradients are the CPU's in float64. With `spoil`, the loss leaves out what that makes NaN."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    if spoil:
        arrays[spoil[0]][spoil[1]] = np.nan
    results, cotangent = [], None
    for device, kind in [("cpu", "float64"), ("cuda", dtype)]:
        with dask.config.set({"locograd.device": device}):
            leaves = [lg.tensor(x, kind, chunks=-1 if i else chunks, requires_grad=True) for i, x in enumerate(arrays)]
            y = function(*leaves)
            if cotangent is None:
                cotangent = np.where(np.isnan(y.compute()), 0, random.standard_normal(y.shape)).astype(dtype)
            y.backward(cotangent.astype(kind))
            results.append(lg.compute(y, *(leaf.grad for leaf in leaves)))
    for expected, actual in zip(*results, strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual.astype(float), expected, 0, TOLERANCES[dtype] * np.nanmax(abs(expected)))
    assert not spoil or (np.isnan(results[0][0]).any() and np.isfinite(results[0][1:][spoil[0]]).all())


def on_tensor_cores(ran_on_gpu):
    return [op.name for op in ran_on_gpu if isinstance(op, OnTensorCores)]


@pytest.fixture
def without_cudnn(cuda, monkeypatch):
    monkeypatch.setattr(namespace_for("cuda:0").thread, "cudnn", None)


PRODUCTS = {
    "matrices": (lg.matmul, [(9, 16), (16, 5)]),
    "transposed": (lambda a, b: a.T @ b.T, [(16, 9), (5, 16)]),
    "stacks": (lg.matmul, [(2, 3, 4, 8), (2, 3, 8, 5)]),
    "heads": (partial(lg.einsum, "blhe,bshe->bhls"), [(2, 4, 3, 8), (2, 5, 3, 8)]),
    "strided": (lambda a, b: a[::2, ::-1] @ b[:, 1::3], [(8, 6), (6, 10)]),
    "vector": (lg.matmul, [(9, 16), (16,)]),
    "outer": (lg.matmul, [(9, 1), (1, 5)]),
}


@halves
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_a_half_type_and_its_gradients(name, dtype, ran_on_gpu):
    check(*PRODUCTS[name], dtype)
    assert on_tensor_cores(ran_on_gpu) == ["contract"] * 3


@halves
def test_a_product_in_chunks_keeps_a_gradients_zeros(dtype, ran_on_gpu):
    check(*PRODUCTS["matrices"], dtype, chunks=(4, 8), spoil=(0, (3, 2)))
    assert on_tensor_cores(ran_on_gpu)


@halves
def test_half_types_are_added_up_in_float32(dtype, on_gpu, ran_on_gpu):
    a, b = np.ones((2, 8, 4099), dtype), np.ones((2, 4099, 8), dtype)
    b[:, 2049:] = -1
    assert_same(lg.tensor(a) @ b, np.full((2, 8, 8), -1, dtype), 0)
    wide = lg.tensor(a).astype("float32") @ lg.tensor(abs(b)).astype("float32")
    assert_same(wide, np.full((2, 8, 8), 4099, "float32"), 0)  # which neither half type holds
    assert len(on_tensor_cores(ran_on_gpu)) == 2


def test_a_convolution_or_attention_that_is_asked_for_in_float32_is_not_rounded(like_the_cpu):
    def results():
        random = np.random.default_rng(0)
        x, w = (lg.tensor(random.standard_normal((8, 8, n, 8)), bfloat16).astype("float32") for n in (9, 3))
        return F.conv2d(x, w), F.scaled_dot_product_attention(x, x, x)

    like_the_cpu(results, 1e-4)


@pytest.mark.parametrize(
    ("function", "shape"), [(lg.matmul, (128, 128)), (partial(F.conv2d, padding=3), (32, 32, 8, 8))]
)
def test_float32_is_rounded_to_tf32_only_if_that_is_set(function, shape, on_gpu):
    x = np.full(shape, 1 + 2.0**-12, "float32")
    with dask.config.set({"locograd.device": "cpu"}):
        exact, rounded = (function(lg.tensor(y), y).compute() for y in (x, np.ones_like(x)))
    np.testing.assert_allclose(function(lg.tensor(x), x).compute(), exact, 1e-4)
    with dask.config.set({"locograd.tf32": True}):
        np.testing.assert_allclose(function(lg.tensor(x), x).compute(), rounded, 1e-4)


CONVOLUTIONS = {
    "padded": (partial(F.conv2d, padding=1), [(3, 8, 7, 6), (16, 8, 3, 3)]),
    "strided": (partial(F.conv2d, stride=(2, 3), padding=(1, 0), dilation=(1, 2)), [(3, 3, 8, 9), (5, 3, 3, 2)]),
    "groups and a bias": (partial(F.conv2d, groups=2), [(3, 8, 5, 5), (16, 4, 2, 2), (16,)]),
    "pointwise": (F.conv2d, [(2, 1, 4, 4), (8, 1, 1, 1)]),
    "transposed": (partial(F.conv_transpose2d, stride=2, output_padding=1), [(3, 8, 4, 4), (8, 8, 3, 3)]),
    "volumes": (partial(F.conv3d, stride=(2, 1, 1), padding=(1, 0, 1)), [(3, 2, 5, 3, 4), (4, 2, 3, 2, 3)]),
    "transposed volumes": (partial(F.conv_transpose3d, stride=2, groups=2), [(3, 4, 4, 2, 3), (4, 2, 3, 2, 2)]),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients(name, dtype, cuda):
    check(*CONVOLUTIONS[name], dtype)
    check(*CONVOLUTIONS[name], dtype, chunks={0: 2, 2: 3}, spoil=(0, (1, 0, 2, 0)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cudnn_takes_a_convolution_with_a_bias_over_chunks_of_images(dtype, by_cudnn):
    check(F.conv2d, [(4, 8, 7, 6), (16, 8, 3, 3), (16,)], dtype, chunks={0: 2})
    assert by_cudnn == {"conv_fprop", "conv_dgrad", "conv_wgrad"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_without_cudnn_a_convolution_is_a_product(name, dtype, without_cudnn, by_cudnn, monkeypatch):
    check(*CONVOLUTIONS[name], dtype)
    monkeypatch.setattr("locograd._kernels.cuda.convolution._UNFOLDED_BYTES", 1)
    check(*CONVOLUTIONS[name], dtype, chunks={2: 3}, spoil=(0, (1, 0, 2, 0)))
    assert not by_cudnn


def test_an_infinite_weight_does_not_meet_the_padding(like_the_cpu):
    weight = np.ones((8, 8, 3, 3), "float32")
    weight[0, 0, 0, 0] = np.inf
    like_the_cpu(lambda: [F.conv2d(lg.ones((2, 8, 4, 4), "float32"), weight, padding=1)])


def causal(*vectors):
    return F.scaled_dot_product_attention(*vectors, is_causal=True)


@halves
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (causal, [(2, 3, 20, 16)] * 3),
        (causal, [(2, 2, 9, 8), (2, 2, 20, 8), (2, 2, 20, 8)]),
        (F.scaled_dot_product_attention, [(3, 10, 16), (3, 7, 16), (3, 7, 8)]),
    ],
    ids=["causal", "more keys", "no heads"],
)
def test_attention_and_its_gradients(function, shapes, dtype, by_cudnn):
    check(function, shapes, dtype)
    assert by_cudnn == {"sdpa", "sdpa_backward"}


@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
def test_a_later_nan_reaches_no_earlier_query_and_no_gradient(spoilt, by_cudnn):
    def earlier(*vectors):
        y = causal(*vectors)
        return lg.where(lg.isnan(y).any(-1, keepdims=True), np.nan, y)

    check(earlier, [(2, 2, 12, 8)] * 3, "bfloat16", spoil=(spoilt, (1, 0, 7, 3)))
    assert by_cudnn == {"sdpa", "sdpa_backward"}


def test_attention_that_cudnn_cannot_take(ran_on_gpu, by_cudnn, request):
    check(causal, [(2, 2, 6, 3)] * 3, "bfloat16")
    request.getfixturevalue("without_cudnn")
    check(causal, [(2, 2, 6, 8)] * 3, "bfloat16")
    assert not by_cudnn and len(on_tensor_cores(ran_on_gpu)) == 4
