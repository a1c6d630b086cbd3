"""Interpolation along a chunked axis gives what it does along a whole one, where other ops do it."""

import tracemalloc

import numpy as np
import pytest

import locograd as lg
from locograd.nn import functional as F
from tests.support import assert_same


def value_and_gradient(x, chunks, spoiled, **options):
    leaf = lg.tensor(x, chunks=chunks, requires_grad=True)
    result = F.interpolate(leaf, **options)
    cotangent = np.random.default_rng(1).normal(size=result.shape)
    cotangent[0, 0, spoiled % result.shape[2]] = np.nan
    result.backward(cotangent)
    return lg.compute(result, leaf.grad)


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(n, marks=pytest.mark.large) for n in range(20, 400))])
def test_values_gradients_and_nans_do_not_depend_on_the_chunks(seed, tune):
    tune(tiled=seed % 5 == 4)
    random = np.random.default_rng(seed)
    x = random.normal(size=(1, 2, length := int(random.integers(4, 20)), 2))
    x[0, 1, random.integers(length)] = np.nan
    factor = [2, 3, random.uniform(0.3, 1), random.uniform(1, 8)][seed % 4]
    options = {"scale_factor": (factor, 1), "mode": "bicubic" if seed % 3 == 2 else "bilinear"}
    options |= {"align_corners": random.random() < 0.3, "spoiled": random.integers(1000)}
    sizes = tuple(np.diff([0, *np.sort(random.integers(1, length, 3)), length]).tolist())
    whole, cut = (value_and_gradient(x, chunks, **options) for chunks in (-1, (-1, -1, sizes, -1)))
    for actual, expected in zip(cut, whole, strict=True):
        assert_same(actual, expected)


def test_vmap_of_a_chunked_axis():
    x = np.random.default_rng(0).normal(size=(3, 1, 2, 6))
    batched = lg.vmap(lambda x: F.interpolate(x, 9, mode="linear"))(lg.tensor(x, chunks=(-1, -1, -1, 2)))
    assert_same(batched[:, 0], F.interpolate(x[:, 0], 9, mode="linear").compute())


def test_chunks_grow_at_most_twice_as_long():
    result = F.interpolate(lg.zeros((1, 1, 1 << 30), chunks=1 << 20), scale_factor=6, mode="linear")
    assert set(result.chunks[2]) == {2 << 20}


def test_the_gradient_of_a_long_signal_needs_no_room_for_all_its_terms():
    x = lg.zeros((1, 1, 1 << 16), chunks=1 << 15).requires_grad_()
    result = F.interpolate(x, scale_factor=8, mode="linear")
    result.backward(lg.ones_like(result))
    tracemalloc.start()
    try:
        gradient, peak = x.grad.compute(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(gradient, np.full(x.shape, 8.0))
    assert peak < 4 * result.nbytes
