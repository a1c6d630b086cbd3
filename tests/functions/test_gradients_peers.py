"""Values and gradients of the array functions, chunked at random, against PyTorch's."""

import numpy as np
import pytest

import locograd as lg
from tests.functions.generators import with_item
from tests.support import assert_same, chunked_at_random

pytestmark = pytest.mark.peers

UNARY = """abs acos asin asinh atan atanh ceil cos cosh deg2rad erf exp exp2 expm1 log1p nan_to_num prod ravel
    reciprocal round sign sin sinh square tan tanh trace tril triu"""
BINARY = "atan2 copysign fmax fmin fmod hypot logaddexp maximum minimum remainder"
MASK = np.array([True, False, True, True, False])


def cloned_with(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def padded(ours, theirs):
    return (
        lambda m, x, y: m.pad(x, ((1, 2), (3, 0)), ours),
        lambda m, x, y: m.nn.functional.pad(x[None], (3, 0, 1, 2), theirs)[0],
    )


# One function of a namespace and two matrices, or a pair of them: ours, then PyTorch's.
CASES = {
    **{name: lambda m, x, y, name=name: getattr(m, name)(x) for name in UNARY.split()},
    **{name: lambda m, x, y, name=name: getattr(m, name)(x, y[0]) for name in BINARY.split()},
    "logarithms": lambda m, x, y: m.log10(x + 1) * m.log2(y + 1) + m.acosh(x + 2) ** (y + 1),
    "clip": lambda m, x, y: m.clip(x, y - 0.5, y + 0.5),
    "clip on a bound": lambda m, x, y: m.clip(x * (x > 0), 0, 0.5) + m.clip(x - x.detach(), 0, 1),
    "prod with zeros": lambda m, x, y: (x + (x * (y > 0.3) * -1).detach()).prod(1),
    "cumprod with zeros": lambda m, x, y: (x + (x * (y > 0.3) * -1).detach()).cumprod(1),
    "cumsum": lambda m, x, y: x.cumsum(0) * y,
    "nanmean": lambda m, x, y: m.nanmean(m.where(y > 0.5, np.nan, x), 0) + m.nansum(m.where(y > 0, np.nan, x)),
    "logsumexp": lambda m, x, y: m.logsumexp(x, 0),
    "std": lambda m, x, y: x.std(0, correction=1),
    "einsum": lambda m, x, y: m.einsum("ij,kj,jj->ik", x, y, x[:4]),
    "tensordot": lambda m, x, y: m.tensordot(x, y, ([0], [0])) + m.outer(x[0], y[1]),
    "shifts": lambda m, x, y: m.diff(m.roll(m.flip(x, (0,)), (2, -1), (0, 1)), 2, 0),
    "tile": lambda m, x, y: m.tile(x, (2, 3)),
    "diagonal": lambda m, x, y: m.diagonal(m.moveaxis(x, 0, 1), 1),
    "topk": lambda m, x, y: m.topk(x, 2, 0)[0],
    "index": lambda m, x, y: x[[0, 0, 4], [1, 1, -1]] * y[MASK][:, 2] + x[y > 0].sum(),
    "tied maxima": (lambda m, x, y: m.clip(x, -1, 0.2).max(0), lambda m, x, y: m.clip(x, -1, 0.2).amax(0)),
    "sort": (lambda m, x, y: m.sort(x, 0), lambda m, x, y: m.sort(x, 0)[0]),
    "repeat": (lambda m, x, y: x.repeat(3, 1), lambda m, x, y: x.repeat_interleave(3, 1)),
    "windows": (lambda m, x, y: m.sliding_window_view(x, 3, 0), lambda m, x, y: x.unfold(0, 3, 1)),
    "take_along_axis": (
        lambda m, x, y: m.take_along_axis(x, y.argsort(0) // 2, 0),
        lambda m, x, y: m.take_along_dim(x, y.argsort(0) // 2, 0),
    ),
    "scatter_add": (
        lambda m, x, y: m.scatter_add(x, [0, 3, 0, 3, 1], y),
        lambda m, x, y: x.index_add(0, m.tensor([0, 3, 0, 3, 1]), y),
    ),
    "assignment": (
        lambda m, x, y: with_item(with_item(x, np.s_[1::2, 1:], y[0, 1:]), y > 0, x[y > 0] ** 2),
        lambda m, x, y: cloned_with(cloned_with(x, np.s_[1::2, 1:], y[0, 1:]), y > 0, x[y > 0] ** 2),
    ),
    "pad constant": padded("constant", "constant"),
    "pad edge": padded("edge", "replicate"),
    "pad reflect": padded("reflect", "reflect"),
    "pad wrap": padded("wrap", "circular"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_has_pytorchs_value_and_gradients(name, pretend):
    import torch

    pretend(3)
    ours, theirs = CASES[name] if isinstance(CASES[name], tuple) else [CASES[name]] * 2
    random = np.random.default_rng(0)
    arrays = random.uniform(-0.9, 0.9, (2, 5, 4))
    peers = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(torch, *peers)
    cotangent = random.standard_normal(expected.shape)
    expected.backward(torch.tensor(cotangent))

    for _ in range(3):
        leaves = [chunked_at_random(random, array, requires_grad=True) for array in arrays]
        result = ours(lg, *leaves)
        result.backward(cotangent)
        assert_same(result, expected.detach().numpy())
        for leaf, peer in zip(leaves, peers, strict=True):
            grad = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad
            assert_same(grad, np.zeros(leaf.shape) if peer.grad is None else peer.grad.numpy())
