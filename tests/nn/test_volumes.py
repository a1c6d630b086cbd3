"""The 3-d layers against NumPy, the chunks that they keep, and a volume that is larger than a worker."""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import locograd as lg
from locograd import nn
from locograd.nn import functional
from tests.support import assert_same, peak_resident_bytes

X, WEIGHT = (np.random.default_rng(0).normal(size=shape) for shape in [(2, 2, 7, 4, 5), (3, 2, 3, 2, 2)])
CHUNKS = (-1, -1, (3, 0, 1, 3), (1, 3), -1)


def test_a_convolution_across_chunks_and_its_transpose(anywhere):
    windows = sliding_window_view(X, (3, 2, 2), (2, 3, 4))[:, :, ::2]
    x = lg.tensor(X, chunks=CHUNKS, requires_grad=True)
    y = functional.conv3d(x, WEIGHT, stride=(2, 1, 1))
    (y * y / 2).sum().backward()
    result, gradient, transposed = lg.compute(y, x.grad, functional.conv_transpose3d(y, WEIGHT, stride=(2, 1, 1)))
    assert_same(result, np.einsum("ncdhwijk,ocijk->nodhw", windows, WEIGHT))
    assert_same(gradient, transposed)


@pytest.mark.parametrize("window", [(2, 2, 2), (4, 3, 3)], ids=["at once", "by planes"])
def test_max_pooling_across_chunks_gives_values_and_their_indices(window):
    values, indices = lg.compute(*functional.max_pool3d(lg.tensor(X, chunks=CHUNKS), window, 1, return_indices=True))
    assert_same(values, sliding_window_view(X, window, (2, 3, 4)).max((5, 6, 7)))
    assert_same(np.take_along_axis(X.reshape(2, 2, -1), indices.reshape(2, 2, -1), 2), values.reshape(2, 2, -1))


def test_max_pooling_does_not_move_before_a_sum_that_varies_with_the_depth():
    ramp = -3.0 * np.arange(7)[:, None, None]
    pooled = functional.max_pool3d(lg.tensor(X) + ramp, 2, 1)
    assert_same(pooled, sliding_window_view(X + ramp, (2, 2, 2), (2, 3, 4)).max((5, 6, 7)))


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(2, 2, 3, padding=1), nn.ConvTranspose3d(2, 2, 2, 2), nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(100)],
    ids=lambda layer: type(layer).__name__,
)
def test_the_spatial_axes_stay_chunked(layer):
    result = layer(lg.zeros((2, 2, 256, 256, 256), "float32", chunks=(2, 2, 64, 128, 128)))
    assert list(map(len, result.chunks[2:])) == [4, 2, 2]


def loss_and_gradients(x, norm):
    """The parameters of a network that has each kind of layer; its loss; and the gradients in them and in `x`."""
    lg.random.seed(0)
    layers = nn.Conv3d(4, 8, 3, padding=1), norm(), nn.LeakyReLU(), nn.MaxPool3d(2), nn.ConvTranspose3d(8, 1, 2, 2)
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="trilinear")).astype(x.dtype)
    loss = lg.square(model(x.requires_grad_())).mean()
    loss.backward()
    return list(model.parameters()), loss, [leaf.grad for leaf in (*model.parameters(), x)]


NORMS = {
    "instance": lambda: nn.InstanceNorm3d(8, affine=True),
    "group": lambda: nn.GroupNorm(2, 8),
    "batch": lambda: nn.BatchNorm3d(8),
}


@pytest.mark.parametrize("norm", ["instance", *(pytest.param(x, marks=pytest.mark.large) for x in ("group", "batch"))])
def test_a_network_on_one_volume_does_not_depend_on_its_chunks(norm, client):
    volume, results = np.random.default_rng(0).normal(size=(1, 4, 8, 7, 6)), []
    for chunks in (-1, (1, -1, (3, 0, 5), 4, (1, 5))):
        _, loss, gradients = loss_and_gradients(lg.tensor(volume, chunks=chunks), NORMS[norm])
        results.append(lg.compute(loss, *gradients))
    for whole, cut in zip(*results, strict=True):
        np.testing.assert_allclose(cut, whole, rtol=1e-9, atol=1e-13)


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("norm", "chunk"), [("instance", (32, 32, 32)), ("group", (2, -1, -1))])
def test_a_network_on_one_volume_that_is_larger_than_a_worker(norm, chunk):
    limit = 512 << 20
    with lg.local_cluster(2, memory_limit=limit) as client:
        pids = client.run(os.getpid)
        x = lg.random.uniform(-1, 1, (1, 4, 352, 320, 320), dtype="float32", chunks=(1, 4, *chunk))
        parameters, loss, gradients = loss_and_gradients(x, NORMS[norm])
        slopes = [(value * gradient).sum() for value, gradient in zip((*parameters, x), gradients, strict=True)]
        loss, weight, bias, scale, shift, up_weight, up_bias, volume = lg.compute(loss, *slopes)
        print(peaks := client.run(peak_resident_bytes))
        assert client.run(os.getpid) == pids
    assert x.nbytes > limit > max(peaks.values())
    # By Euler's theorem, since scaling these arguments scales the loss, or has the same effect on it.
    found, expected = [up_weight + up_bias, scale + shift, weight + bias, volume], [2 * loss, up_weight, 0, weight]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * loss)
