"""Compares an imported module with PyTorch's own."""

import numpy as np

import locograd as lg
from locograd._torch.program import mapped
from tests.support import assert_same


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return [leaf for leaf in found if leaf is not None]


def assert_alike(theirs, ours, *inputs, tolerance=1e-9):
    """In outputs, in the gradients of parameters and inputs, and in the state afterwards. The batch is chunked."""
    import torch

    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    given = [lg.tensor(x.detach(), chunks={0: (len(x) - 1, 0, 1)}, requires_grad=x.requires_grad) for x in inputs]
    theirs.zero_grad()
    ours.zero_grad()
    expected, actual = leaves(theirs(*(x.clone() for x in inputs))), leaves(ours(*given))
    assert [x.requires_grad for x in actual] == [x.requires_grad for x in expected]
    random = np.random.default_rng(0)
    weights = [random.standard_normal(tuple(x.shape)) for x in expected]
    sum((x * torch.tensor(w)).sum() for x, w in zip(expected, weights, strict=True)).backward()
    sum((x * w).sum() for x, w in zip(actual, weights, strict=True)).backward()

    assert list(ours.state_dict()) == list(theirs.state_dict())
    pairs = [*zip(actual, expected, strict=True)]
    pairs += zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True)
    for own, other in zip([*given, *ours.parameters()], [*inputs, *theirs.parameters()], strict=True):
        assert (own.grad is None) == (other.grad is None)
        pairs += [(own.grad, other.grad)] * (other.grad is not None)
    for number, (value, (_, other)) in enumerate(zip(lg.compute(*(x for x, _ in pairs)), pairs, strict=True)):
        print(number)  # shown if it fails
        assert_same(value, other.detach().numpy(), tolerance)
