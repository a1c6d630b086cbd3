"""`scatter_reduce` against PyTorch's, in uneven chunks, with ties and zeros."""

from itertools import product

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same, chunked_at_random

pytestmark = pytest.mark.peers

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]
SHAPES = [
    ((4, 3), 0, (7, 3), (7, 3)),
    ((3, 3, 2), -2, (2, 5, 1), (2, 5, 1)),
    ((5,), 0, (1,), (1,)),
    ((2,), 0, (0,), (3,)),
]
CASES = [
    pytest.param(
        *case, marks=[pytest.mark.large] * (case[2:] != (SHAPES[0], "float64") or case[1] != (len(case[0]) == 4))
    )
    for case in product(REDUCTIONS, [True, False], SHAPES, ["float64", "int32"])
]


@pytest.mark.parametrize(("reduce", "include_self", "shapes", "dtype"), CASES)
def test_values_and_gradients(reduce, include_self, shapes, dtype, torch):
    random, (shape, dim, index_shape, source_shape) = np.random.default_rng(0), shapes
    x, source = (random.integers(-2, 3, size).astype(dtype) for size in (shape, source_shape))
    x += 0 if include_self else 7  # PyTorch would count an element that takes no part among the ties
    index, is_float = random.integers(0, shape[dim], index_shape), dtype == "float64"
    ours = [chunked_at_random(random, array, requires_grad=is_float) for array in (x, source)]
    theirs = [torch.tensor(array, requires_grad=is_float) for array in (x, source)]
    result = ours[0].scatter_reduce(dim, chunked_at_random(random, index), ours[1], reduce, include_self=include_self)
    expected = theirs[0].scatter_reduce(dim, torch.tensor(index), theirs[1], reduce, include_self=include_self)
    assert_same(result.detach(), expected.detach().numpy())
    if is_float and index.size:
        result.backward(seed := random.normal(size=shape))
        expected.backward(torch.tensor(seed))
        for gradient, other in zip(lg.compute(*(t.grad for t in ours)), theirs, strict=True):
            assert_same(gradient, other.grad.numpy())
