"""An outside solver gets NumPy's arrays from a GPU, and bounded L-BFGS runs there."""

import numpy as np

import locograd as lg
from tests.support import assert_same
from tests.transforms import test_numpy_op as numpy_op


def test_an_outside_solver_factorises_once(on_gpu, tmp_path):
    numpy_op.test_each_call_factorises_once_for_its_value_and_its_gradient(tmp_path / "calls")


def test_lbfgs_keeps_to_its_bounds(on_gpu):
    x = lg.ones(3, requires_grad=True)
    optimizer = lg.optim.LBFGS([x], bounds=(0, 2.5))

    def closure():
        optimizer.zero_grad()
        (loss := (((x - [-1, 2, 3]) * [1, 3, 9]) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    assert_same(x, np.array([0, 2, 2.5]), 1e-5)
