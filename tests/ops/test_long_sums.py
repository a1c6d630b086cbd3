"""Sums in products, scatters, layers and over chunks are accurate in float32, however long they are."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._backends.namespace import HOST
from locograd._base.chunks import whole
from locograd._graph import Place
from locograd._kernels.cpu.convolution.launch import conv_weight_grad
from locograd._ops.nn.convolution import ConvWeightGrad
from locograd._ops.nn.sliding import Sliding
from locograd.nn import functional as F

# Equal terms are the worst case: each addition rounds the same way.
TERM = np.float32(290.3)
LONG = 100_000


def assert_accurate(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual.compute().astype(float), expected, rtol=tolerance)


def terms(*shape, **options):
    return lg.tensor(np.full(shape, TERM), **options)


def ones(*shape):
    return lg.tensor(np.ones(shape, "float32"))


def gradient(function, *shape):
    """In weights of this shape, of the sum of the result times `TERM`."""
    return lg.grad(lambda w: (function(w) * TERM).sum())(ones(*shape))


@pytest.fixture(scope="module")
def temperatures():
    return 290 + np.random.default_rng(0).standard_normal((4_000_000, 2), "float32")


@pytest.mark.slow
def test_scatter_add_of_millions_of_rows_into_two(temperatures):
    rows, values = lg.arange(len(temperatures), chunks=-1) % 2, lg.tensor(temperatures, chunks=-1)
    sums = lg.scatter_add(lg.zeros((2, 2), "float32"), rows, values)
    assert_accurate(sums, [temperatures[i::2].sum(0, float) for i in range(2)])


def test_batch_norm_of_millions_of_rows(temperatures):
    layer = nn.BatchNorm1d(2, momentum=1.0)
    result = layer(lg.tensor(temperatures, chunks=-1))[:100].compute()
    mean, variance = temperatures.mean(0, float), temperatures.var(0, float)
    assert_accurate(layer.running_mean, mean)
    assert_accurate(layer.running_var, variance)
    # The mean itself is rounded to float32.
    np.testing.assert_allclose(result, (temperatures[:100] - mean) / np.sqrt(variance + 1e-5), atol=1e-4)


ZEROS = np.zeros(LONG, int)
SUMS = {
    "dot": lambda: terms(10 * LONG) @ ones(10 * LONG) / 10,
    "vector times matrix": lambda: ones(LONG) @ terms(LONG, 3),
    "matrix times vector": lambda: terms(LONG, 3).T @ ones(LONG),
    "matrices": lambda: terms(10 * LONG, 2).T @ ones(10 * LONG, 2) / 10,
    "small matrices": lambda: terms(LONG // 4, 5).T @ ones(LONG // 4, 7) * 4,
    "stacks": lambda: lg.einsum("bk,bkn->bn", ones(2, LONG), terms(2, LONG, 2)),
    "sparse row": lambda: lg.sparse_coo([ZEROS, ZEROS], terms(LONG), (1, 1)) @ ones(1, 2),
    "sparse value": lambda: gradient(lambda w: lg.sparse_coo([[0], [0]], w, (1, 1)) @ ones(1, LONG), 1),
    "scatter along columns": lambda: lg.scatter_add(lg.zeros((2, 1), "float32"), ZEROS, terms(2, LONG), 1),
    "embedding": lambda: gradient(lambda w: F.embedding(ZEROS, w), 1, 2),
    "take_along_axis": lambda: gradient(lambda w: lg.take_along_axis(w, ZEROS[None], 1), 1, 1),
    "points": lambda: gradient(lambda w: w[ZEROS, ZEROS], 1, 1),
    "filter over a signal": lambda: gradient(lambda w: F.conv1d(ones(1, 1, LONG + 1), w), 1, 1, 2),
    "filter over a batch": lambda: gradient(lambda w: F.conv1d(ones(LONG, 1, 2), w), 2, 1, 2),
    "long filter": lambda: F.conv1d(terms(1, 1, 2000), ones(1, 1, 2000)) * 50,
    "attention": lambda: F.scaled_dot_product_attention(ones(1, 1), ones(LONG, 1), terms(LONG, 2)) * LONG,
    "overlapping windows": lambda: F.avg_pool1d(terms(1, 1, 2001), 2000, 1) * LONG,
    "overlapping maxima": lambda: (
        gradient(lambda w: F.max_pool1d(lg.pad(w, ((0, 0), (0, 0), (1999, 1999))), 2000, 1), 1, 1, 1) * 50
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum(name):
    assert_accurate(SUMS[name](), LONG * float(TERM))


def test_rows_with_many_terms_among_rows_with_few():
    random = np.random.default_rng(0)
    rows, values = random.geometric(0.05, 20_000) - 1, random.integers(-9, 9, (20_000, 5)).astype("float32")
    expected = np.zeros((300, 5))
    np.add.at(expected, rows, values)
    assert_accurate(lg.scatter_add(lg.zeros((300, 5), "float32", chunks=7), rows, values), expected, 0)


@pytest.mark.parametrize("dtype", ["float16", lg.bfloat16], ids=["float16", "bfloat16"])
def test_half_precision_is_rounded_once(dtype):
    x, places = lg.ones(4096, dtype, chunks=3000), ZEROS[:4096]
    for total in (
        x @ x,
        lg.scatter_add(lg.zeros(1, dtype), places, x),
        lg.grad(lambda w: F.max_pool2d(lg.pad(w, 63)[None], 64, 1).sum())(lg.ones((1, 1), dtype)),
        lg.grad(lambda w: w[places].sum())(lg.ones(1, dtype)),
        lg.grad(lambda w: F.conv1d(x[None, None], w).sum())(lg.ones((1, 1, 1), dtype)),
    ):
        assert_accurate(total, 4096, 0)


def test_partial_sums_over_thousands_of_chunks(anywhere):
    x = lg.full((2000, 2), TERM, "float32", chunks=(1, 2))
    assert_accurate(x.T @ x, 2000 * float(TERM) ** 2, 2e-6)


def test_partial_sums_over_thousands_of_tiles(tune):
    tune(tiled=True)
    x = terms(4000, 2, chunks=2000)
    assert_accurate(abs(x)[:, 0] @ x, 4000 * float(TERM) ** 2, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "channels", "side", "taps"),
    [(2000, 1, 32, 1), (1, 1, 1400, 1), (1000, 16, 32, 3)],
    ids=["many images", "one image", "Winograd"],
)
def test_the_gradient_of_a_filter_in_a_kernel(batch, channels, side, taps):
    images = np.broadcast_to(np.float32(1), (batch, channels, side + taps - 1, side + taps - 1))
    grad = np.broadcast_to(TERM, (batch, channels, side, side))
    place = Place(whole((channels, channels, taps, taps)), (whole(images.shape), whole(grad.shape)))
    total = conv_weight_grad(
        ConvWeightGrad(Sliding((taps, taps), (1, 1), (0, 0), (1, 1)), 1), HOST, place, images, grad
    )
    np.testing.assert_allclose(total, batch * side**2 * float(TERM), rtol=1e-5)


@pytest.mark.large
@pytest.mark.parametrize("channels", [1, 16], ids=["direct", "Winograd"])
def test_the_gradient_of_a_filter_over_one_deep_volume(channels):
    images = np.broadcast_to(np.float32(1), (1, channels, 4002, 18, 18))
    grad = np.broadcast_to(TERM, (1, channels, 4000, 16, 16))
    place = Place(whole((channels, channels, 3, 3, 3)), (whole(images.shape), whole(grad.shape)))
    op = ConvWeightGrad(Sliding((3, 3, 3), (1, 1, 1), (0, 0, 0), (1, 1, 1)), 1)
    np.testing.assert_allclose(conv_weight_grad(op, HOST, place, images, grad), 4000 * 16**2 * float(TERM), rtol=1e-5)


@pytest.mark.slow
def test_attention_to_many_keys_in_a_kernel(tune):
    tune(compiled=True)
    assert_accurate(F.scaled_dot_product_attention(ones(1, 1), ones(30_000, 1), terms(30_000, 2)), TERM)
