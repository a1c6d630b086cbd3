"""Complex values on a GPU, where CuPy computes them one op at a time."""

import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._base.dtypes import COMPLEX128, FLOAT64
from locograd._kernels import FusedKernel
from locograd._kernels.cuda import namespace_for
from locograd._kernels.fusion.fused_op import FusedOp
from tests.ops.complex_table import COMPOSED
from tests.ops.row import cplx
from tests.ops.table import ROWS
from tests.ops.test_complex import variants
from tests.ops.test_table import check, generator, in_two_chunks
from tests.support import assert_same
from tests.train.test_complex import adam, as_complex

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC

NAMES = "multiply divide exp absolute sum prod cumsum cumprod matmul where sort take pad roll maximum max"


@pytest.mark.parametrize("row", [row for row in ROWS if row.name in NAMES.split()], ids=lambda row: row.name)
def test_ops_of_the_table(row, on_gpu, pretend):
    pretend(2)
    check(next(variants(row)), generator(row), in_two_chunks)


@pytest.mark.parametrize("row", COMPOSED, ids=lambda row: row.name)
def test_composed_functions(row, on_gpu):
    check(row, generator(row), in_two_chunks)


def test_training(like_the_cpu):
    like_the_cpu(lambda: [as_complex(adam), as_complex(lambda p: lg.optim.LBFGS(p, max_iter=3), steps=1)])


def test_a_kernel_that_was_planned_for_cpus_too(cuda):
    z, xp = cplx(3, 5)(np.random.default_rng(0)), namespace_for("cuda:0")
    xp.activate()
    ops = FusedOp("exp", COMPLEX128, (0,)), FusedOp("imag", FLOAT64, (1,)), FusedOp("add", FLOAT64, (2,), (1,))
    kernel = FusedKernel(ops, (1, 3))
    for actual, expected in zip(xp.run(kernel, [xp.asarray(z)]), kernel(HOST, z), strict=True):
        assert_same(actual.get(), expected)
