"""The 3-d layers against NumPy, and the chunks that they keep."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import locograd as lg
from locograd import nn
from locograd.nn import functional
from tests.support import assert_same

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


def test_max_pooling_across_chunks_gives_values_and_their_indices():
    values, indices = lg.compute(*functional.max_pool3d(lg.tensor(X, chunks=CHUNKS), 2, 1, return_indices=True))
    assert_same(values, sliding_window_view(X, (2, 2, 2), (2, 3, 4)).max((5, 6, 7)))
    assert_same(np.take_along_axis(X.reshape(2, 2, -1), indices.reshape(2, 2, -1), 2), values.reshape(2, 2, -1))


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(2, 2, 3, padding=1), nn.ConvTranspose3d(2, 2, 2, 2), nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(100)],
    ids=lambda layer: type(layer).__name__,
)
def test_the_spatial_axes_stay_chunked(layer):
    result = layer(lg.zeros((2, 2, 256, 256, 256), "float32", chunks=(2, 2, 64, 128, 128)))
    assert list(map(len, result.chunks[2:])) == [4, 2, 2]
