"""An outside solver gets NumPy's arrays from a GPU, and linear algebra and bounded L-BFGS run there."""

import numpy as np
import pytest

import locograd as lg
from tests.functions import test_cg, test_decompositions
from tests.ops.linalg_table import COMPOSED
from tests.ops.test_table import check, generator, in_two_chunks
from tests.support import assert_same
from tests.transforms import test_numpy_op as numpy_op


def test_an_outside_solver_factorises_once(on_gpu, tmp_path):
    numpy_op.test_each_call_factorises_once_for_its_value_and_its_gradient(tmp_path / "calls")


@pytest.mark.parametrize("row", COMPOSED, ids=lambda row: row.name)
def test_linear_algebra(row, on_gpu):
    check(row, generator(row), in_two_chunks)


def test_singular_determinants_and_conjugate_gradients(on_gpu):
    test_decompositions.test_the_derivatives_of_a_determinant_at_any_rank(1)
    test_cg.test_second_and_forward_derivatives()


def test_lbfgs_keeps_to_its_bounds(on_gpu):
    x = lg.ones(3, requires_grad=True)
    optimizer = lg.optim.LBFGS([x], bounds=(0, 2.5))

    def closure():
        optimizer.zero_grad()
        (loss := (((x - [-1, 2, 3]) * [1, 3, 9]) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    assert_same(x, np.array([0, 2, 2.5]), 1e-5)
