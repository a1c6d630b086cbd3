"""Linear algebra, sparse products and L-BFGS against PyTorch's."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same

pytestmark = pytest.mark.peers


def sparse(library, values):
    make = lg.sparse_coo if library is lg else lambda *parts: library.sparse_coo_tensor(*parts, check_invariants=True)
    return make([[0, 2, 2, 1], [3, 0, 0, 1]], values, (3, 4))


def lower_solution(library, a, b):
    return library.linalg.solve_triangular(a, b, **({"lower": True} if library is lg else {"upper": False}))


CASES = {
    "solve": (lambda m, a, b: m.linalg.solve(a, b), (2, 4, 4), (4, 3)),
    "solve_triangular": (lower_solution, (2, 4, 4), (2, 4, 3)),
    "cholesky": (lambda m, a: m.linalg.cholesky(a), (2, 4, 4)),
    "inv": (lambda m, a: m.linalg.inv(a), (2, 4, 4)),
    "slogdet": (lambda m, a: m.linalg.slogdet(a)[1], (2, 4, 4)),
    "tall lstsq": (lambda m, a, b: m.linalg.lstsq(a, b)[0], (30, 4), (30, 2)),
    "wide lstsq": (lambda m, a, b: m.linalg.lstsq(a, b)[0], (3, 5), (3, 2)),
    "nuclear norm": (lambda m, a: m.linalg.norm(a, "nuc"), (3, 5)),
    "det": (lambda m, a: m.linalg.det(a), (2, 4, 4)),
    "pinv": (lambda m, a: m.linalg.pinv(a), (30, 3)),
    "eigh": (lambda m, a: m.linalg.eigh(a)[1] ** 2 * m.linalg.eigvalsh(a)[..., None, :], (2, 4, 4)),
    "qr": (lambda m, a: m.linalg.qr(a)[0] ** 2 @ m.linalg.qr(a)[1] ** 2, (30, 3)),
    "svd": (lambda m, a: m.linalg.svd(a, False)[0] @ m.linalg.svd(a, False)[2], (30, 3)),
    "sparse": (lambda m, values, x: sparse(m, values) @ x, (4,), (4, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    import torch

    function, *shapes = CASES[name]
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in shapes]
    arrays = [a @ a.mT + np.eye(4) if a.shape[-2:] == (4, 4) else a for a in arrays]
    ours = [lg.tensor(array, chunks=3, requires_grad=True) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    result, expected = function(lg, *ours), function(torch, *theirs)
    cotangent = random.standard_normal(result.shape)
    result.backward(cotangent)
    expected.backward(torch.tensor(cotangent))
    assert_same(result, expected.detach().numpy())
    for leaf, peer in zip(ours, theirs, strict=True):
        assert_same(leaf.grad, peer.grad.numpy())


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.3},
        {"max_iter": 3, "history_size": 4},
        {"line_search_fn": "strong_wolfe", "max_iter": 8},
        {"line_search_fn": "strong_wolfe", "max_iter": 6, "history_size": 3, "lr": 20},
        {"line_search_fn": "strong_wolfe", "max_iter": 6, "max_eval": 30, "lr": 0.01},
    ],
    ids=str,
)
def test_lbfgs_takes_pytorchs_steps(options):
    import torch

    random = np.random.default_rng(0)
    data = [random.standard_normal(shape) for shape in ((50, 6), (50, 2), (6, 2), (2,))]

    def trajectory(library):
        x, y, w, b = (library.tensor(array, requires_grad=i > 1) for i, array in enumerate(data))
        optimizer, calls = library.optim.LBFGS([w, b], **options), []

        def closure():
            optimizer.zero_grad()
            loss = ((x @ w + b - y) ** 4).mean() + library.cos(w).sum()
            loss.backward()
            calls.append(loss.item())
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return np.array(calls), np.asarray(w.detach())

    for actual, expected in zip(trajectory(lg), trajectory(torch), strict=True):
        assert_same(actual, expected, 1e-8)
