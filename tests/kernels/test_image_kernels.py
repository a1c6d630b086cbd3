"""The kernels for convolution and pooling give what the ops' plain NumPy code gives, for any geometry."""

import numpy as np
import pytest

import locograd as lg
from locograd._kernels.cpu.convolution import launch
from locograd._plan import plan_for
from locograd._plan.codegen import program
from locograd.nn import functional as F


def outputs_and_gradients(function, arrays, chunks):
    leaves = [lg.tensor(array, chunks=split, requires_grad=True) for array, split in zip(arrays, chunks, strict=True)]
    result = function(*leaves)
    result.backward(np.random.default_rng(1).normal(size=result.shape))
    return lg.compute(result, *(leaf.grad for leaf in leaves))


@pytest.fixture
def compare(monkeypatch):
    def check(function, arrays, chunks):
        results = []
        for smallest in (1 << 60, 1):
            monkeypatch.setattr(program, "_SMALLEST_KERNEL", smallest)
            monkeypatch.setattr(program, "_SMALLEST_ONE_OFF", smallest)
            plan_for.cache_clear()
            results.append(outputs_and_gradients(function, arrays, chunks))
        plan_for.cache_clear()
        for plain, compiled in zip(*results, strict=True):
            np.testing.assert_allclose(compiled, plain, rtol=1e-10, atol=1e-10)

    return check


@pytest.mark.parametrize("seed", range(30))
def test_convolution(seed, compare):
    random = np.random.default_rng(seed)
    kernel, stride, dilation, padding = (tuple(random.integers(low, 4, 2).tolist()) for low in (1, 1, 1, 0))
    groups, inward, outward = int(random.choice([1, 1, 3])), random.integers(1, 20), random.integers(1, 20)
    x = random.normal(size=(3, groups * inward, *random.integers(7, 12, 2)))
    weight = random.normal(size=(groups * outward, inward, *kernel))
    split = ((2, 0, 1), -1, 3, 5) if seed % 2 else -1
    compare(lambda x, w: F.conv2d(x, w, None, stride, padding, dilation, groups), [x, weight], [split, -1])


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.large) for n in range(4, 60))])
def test_convolution_of_volumes(seed, compare):
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (tuple(random.integers(1, high, 3).tolist()) for high in (4, 4, 3))
    padding = tuple(random.integers(0, 3, 3).tolist()) if seed % 4 < 2 else 0
    groups, inward, outward = int(random.choice([1, 1, 2])), random.integers(1, 12), random.integers(1, 12)
    x = random.normal(size=(2, groups * inward, *random.integers(5, 9, 3)))
    weight = random.normal(size=(groups * outward, inward, *kernel))

    def convolved(x, weight):  # the first puts the channels last, so that unpadded windows are read in place
        x = F.conv3d(x, np.eye(x.shape[1])[..., None, None, None])
        return F.conv3d(x, weight, None, stride, padding, dilation, groups)

    compare(convolved, [x, weight], [(1, -1, 3, -1, 4) if seed % 2 else -1, -1])


@pytest.mark.parametrize(
    "options", [(2,), *(pytest.param(x, marks=pytest.mark.large) for x in [(3, 2, 1, 1, True), ((2, 1, 3), 1, 0, 2)])]
)
def test_max_pooling_of_volumes(options, compare):
    x = np.random.default_rng(0).choice([0, 1, 2, -np.inf, np.nan], (2, 8, 4, 6, 8), p=[0.32] * 3 + [0.02] * 2)
    for chunks in (-1, (1, -1, 3, 4, -1)):
        compare(lambda x: F.max_pool3d(x, *options), [x], [chunks])


@pytest.mark.parametrize("seed", range(16))
def test_max_pooling_with_ties_and_nans(seed, compare):
    random = np.random.default_rng(seed)
    kernel = [(2, 2), (3, 2)][seed % 2]
    stride, dilation, padding = (tuple(random.integers(low, low + 2, 2).tolist()) for low in (1, 1, 0))
    options = (stride, padding, dilation, seed % 3 == 0) if seed > 3 else ()
    x = random.choice([0, 1, 2, 3, -np.inf, np.nan], (2, 39, 6, 8 + seed % 3), p=[0.24] * 4 + [0.02] * 2)
    # 39 channels take whole vectors, and each narrower one.
    compare(lambda x: F.max_pool2d(x, kernel, *options), [x], [(1, -1, 4, 3) if seed % 4 > 1 else -1])


@pytest.mark.parametrize("norm", [F.instance_norm, lambda x: F.group_norm(x, 2)], ids=["instance", "group"])
def test_normalisation_leaves_the_channels_last(norm, tune, monkeypatch):
    strides, plan_at = {}, launch._plan_at
    monkeypatch.setattr(launch, "_plan_at", lambda *x: strides.setdefault(x[3][1], x[4][1]) and plan_at(*x))
    tune(compiled=True)
    x, weight = (np.random.default_rng(0).random(shape, "float32") for shape in [(2, 1, 3, 4, 4), (16, 16, 3, 3, 3)])
    F.conv3d(norm(F.conv3d(x, weight[:, :1], padding=1)), weight, padding=1).compute()
    assert strides[16] == 4
