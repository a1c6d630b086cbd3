"""On a GPU too, products keep a gradient's zeros, and long sums are accurate."""

import numpy as np
import pytest

import locograd as lg
from locograd._kernels.cuda import namespace_for
from locograd._ops.linalg.matrices import matrix_product
from tests.ops import test_long_sums as long_sums
from tests.ops import test_masked_products as masked
from tests.ops import test_signed_zeros as signed_zeros
from tests.ops.test_matrices import special_operands, term_by_term
from tests.support import assert_same


@pytest.mark.parametrize("name", ["stacks", "sparse data", "convolution", "causal attention", "GRU"])
def test_what_the_loss_leaves_out_reaches_no_gradient(name, on_gpu):
    masked.check(name)


@pytest.mark.parametrize("gradients", [(True, False), (False, True), (True, True)], ids=str)
@np.errstate(invalid="ignore")
def test_only_terms_with_a_zero_gradient_are_left_out(gradients, cuda):
    xp, random = namespace_for("cuda:0"), np.random.default_rng(0)
    xp.activate()
    a, b = special_operands(random, (3, 4, 9), (2, 3, 4, 7))
    product = matrix_product(xp, xp.asarray(a).swapaxes(1, 2), xp.asarray(b), gradients)
    assert_same(product.get(), term_by_term(a.swapaxes(1, 2), b, gradients))


@pytest.mark.parametrize("name", ["vector times matrix", "sparse row", "embedding", "take_along_axis", "points"])
def test_a_long_sum(name, on_gpu):
    long_sums.test_a_long_sum(name)


def test_a_long_row_in_a_fused_kernel(on_gpu):
    x = long_sums.terms(1, 1 << 21, chunks=-1)
    long_sums.assert_accurate(lg.max(x / (x + x).mean(1, keepdims=True)), 0.5, 2e-6)


@pytest.mark.parametrize("name", signed_zeros.FUNCTIONS)
def test_the_sign_of_a_zero_is_numpys(name, on_gpu):
    signed_zeros.test_the_sign_of_a_zero_is_numpys(name)
