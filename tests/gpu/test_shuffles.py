"""On a GPU, the fragments of shuffles pass through the host."""

import numpy as np
import pytest

import locograd as lg
from locograd._ops.linalg.blocked import BlockedProduct


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("bfloat16", 0.05)])
def test_a_large_rechunk_and_product_with_their_gradients(pretend, like_the_cpu, ran_on_gpu, dtype, tolerance):
    pretend(2, budget=2400)

    def results():
        x = lg.tensor(np.random.default_rng(0).uniform(size=(26, 26)), dtype, chunks=(4, -1), requires_grad=True)
        y = x.rechunk((-1, 4)) * 2 + x @ x
        y.sum().backward()
        return y, x.grad

    like_the_cpu(results, tolerance)
    assert any(isinstance(op, BlockedProduct) for op in ran_on_gpu)
