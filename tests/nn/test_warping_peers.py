"""`grid_sample`, `affine_grid`, `fold` and unpooling against PyTorch's, in uneven chunks."""

from itertools import product

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_batch, chunked_everywhere
from tests.support import assert_same

pytestmark = pytest.mark.peers

RANDOM = np.random.default_rng(0)
IN_CI = [
    ("bilinear", "zeros", False, (4, 5)),
    ("bicubic", "reflection", True, (4, 5)),
    ("nearest", "border", False, (2, 4, 3)),
]
CASES = [
    pytest.param(*case, marks=[pytest.mark.large] * (case not in IN_CI))
    for case in product(
        ["bilinear", "nearest", "bicubic"],
        ["zeros", "border", "reflection"],
        [False, True],
        [(4, 5), (1, 3), (2, 4, 3)],
    )
    if case[0] != "bicubic" or len(case[3]) == 2
]


def compare(torch, function, *arrays, chunk=chunked_everywhere):
    ours, theirs = nn.Identity(), torch.nn.Identity()

    def call(module, *tensors):
        return function(nn if module is ours else torch.nn, *tensors)

    assert_trains_like(ours, theirs, *arrays, call=call, chunk=chunk)


@pytest.mark.parametrize(("mode", "padding", "align_corners", "size"), CASES)
def test_grid_sample(mode, padding, align_corners, size, torch):
    x, grid = RANDOM.normal(size=(2, 3, *size)), RANDOM.normal(0, 1.5, (2, *[3] * len(size), len(size)))
    grid[0, 0] = RANDOM.integers(-8, 9, grid[0, 0].shape) / 4  # on pixels, on edges and halfway between
    chunk = chunked_batch if mode == "bicubic" else chunked_everywhere
    compare(
        torch, lambda m, *given: m.functional.grid_sample(*given, mode, padding, align_corners), x, grid, chunk=chunk
    )


@pytest.mark.filterwarnings("ignore:.*unit-size grids")
@pytest.mark.parametrize(("size", "align_corners"), [((3, 1, 4, 5), False), ((3, 2, 2, 1, 3), True)])
def test_affine_grid(size, align_corners, torch):
    theta = RANDOM.normal(size=(3, len(size) - 2, len(size) - 1))
    compare(torch, lambda m, theta: m.functional.affine_grid(theta, size, align_corners), theta)


@pytest.mark.parametrize(
    ("shape", "arguments"), [((3, 12, 12), ((5, 6), (2, 3), 1, (1, 0), (2, 1))), ((8, 4), (4, 2, 2))]
)
def test_fold(shape, arguments, torch):
    compare(torch, lambda m, x: m.Fold(*arguments)(x), RANDOM.normal(size=shape))
    images = RANDOM.normal(size=(*shape[:-2], 2, *np.broadcast_to(arguments[0], 2)))
    compare(torch, lambda m, x: m.Unfold(*arguments[1:])(x), images)


@pytest.mark.parametrize(
    "shape", [pytest.param(s, marks=pytest.mark.large) for s in [(2, 3, 7), (2, 1, 4, 5, 3)]] + [(2, 2, 5, 4)]
)
def test_unpooling(shape, torch):
    def there_and_back(m, x):
        pooled, indices = getattr(m, f"MaxPool{x.ndim - 2}d")(2, return_indices=True)(x)
        unpool = getattr(m, f"MaxUnpool{x.ndim - 2}d")(2)
        return unpool(pooled * pooled, indices, output_size=x.shape)

    compare(torch, there_and_back, RANDOM.normal(size=shape))


def test_of_two_values_for_one_place_the_last_counts(torch):
    x, indices = np.array([[[1.0, 2, 3]]]), np.array([[[1, 1, 3]]])
    expected = torch.nn.functional.max_unpool1d(torch.tensor(x), torch.tensor(indices), 2, 1)
    assert_same(nn.functional.max_unpool1d(lg.tensor(x, chunks=1), indices, 2, 1), expected.numpy())
