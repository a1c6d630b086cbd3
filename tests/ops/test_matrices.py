"""Which terms of a matrix product count as zero."""

from itertools import product

import numpy as np
import pytest

from locograd._backends.namespace import HOST
from locograd._kernels.cpu import contract
from locograd._ops.linalg.contract import Contract
from locograd._ops.linalg.matrices import matrix_product
from tests.support import assert_same


def special_operands(random, *shapes):
    values, shares = [0, 1, -2, np.inf, -np.inf, np.nan], [0.4, 0.24, 0.24, 0.04, 0.04, 0.04]
    return [random.choice(values, shape, p=shares) for shape in shapes]


def term_by_term(a, b, gradients):
    a, b = a[..., None], b[..., None, :, :]
    is_zero = (a == 0) & (gradients[0] | np.isinf(b)) | (b == 0) & (gradients[1] | np.isinf(a))
    return np.where(is_zero & any(gradients), 0, a * b).sum(-2)


@pytest.mark.parametrize("gradients", list(product([False, True], repeat=2)), ids=str)
@np.errstate(invalid="ignore")
def test_only_terms_with_a_zero_gradient_are_left_out(gradients, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr("locograd._ops.linalg.matrices._CHECKED_WHOLE", 0)
    for m, k, n in random.integers(1, 6, (100, 3)):
        a, b = special_operands(random, (m, k), (2, k, n))
        assert_same(matrix_product(HOST, a, b, gradients), term_by_term(a, b, gradients))
    monkeypatch.setattr(contract, "_is_thin", lambda *sides: True)
    monkeypatch.setattr(contract, "_product_for", contract._product_for.__wrapped__)
    for _ in range(50):
        a, b = special_operands(random, (2, 3), (3, 4))
        turned = contract.contract(Contract((0, 1), (1, 2), (2, 0), gradients), HOST, a, b)
        assert_same(turned.T, term_by_term(a, b, gradients))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [1, 3])
def test_a_long_product_with_a_small_result(rows, order):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("float32", order=order) for shape in [(rows, 2000), (2000, 40)])
    assert_same(matrix_product(HOST, a, b), np.einsum("mk,kn->mn", a, b))
