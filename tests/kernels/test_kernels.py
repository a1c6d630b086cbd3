"""Generated kernels give NumPy's results, and only for the dtypes that their ops allow."""

import numpy as np
import pytest

from locograd._backends.namespace import HOST
from locograd._graph import Op
from locograd._kernels import FusedKernel, can_compile, handwritten_kernel
from locograd._kernels.cpu.dispatch import KERNELS
from locograd._kernels.cuda.dispatch import _as_fused
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._ops.linalg.contract import Contract
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.reductions.reduce import Reduce
from tests.kernels.fusable import fusable_functions
from tests.support import assert_same

SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8", "bool"])
def test_every_function_compiles_to_what_its_forward_gives(dtype):
    values = np.array(SPECIAL if dtype.startswith("float") else [0, 1, 2, 100, -3]).astype(dtype)
    inputs = [np.repeat(values, len(values)), np.tile(values, len(values))]
    ops = fusable_functions(inputs)
    assert len(ops) > 10
    fused = tuple(FusedOp(op.function, op.dtype, (0, 1)[:arity]) for op, arity in ops)
    results = FusedKernel(fused, tuple(range(2, 2 + len(fused))))(HOST, *inputs)
    for (op, arity), result in zip(ops, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result, op.forward(HOST, *inputs[:arity]), op.function, strict=True)


def test_any_strides_and_broadcasting():
    random, real = np.random.default_rng(0), np.dtype(float)
    kernel = FusedKernel((FusedOp("multiply", real, (0, 1)), FusedOp("subtract", real, (3, 2))), (4,))
    last = random.random((2, 4, 5, 3)).transpose(0, 3, 1, 2)
    for b, c in [
        (random.random((3, 1, 1)), np.array(2.0)),
        (random.random((2, 3, 4, 10))[..., ::-2], np.broadcast_to(random.random((2, 1, 4, 1)), last.shape)),
    ]:
        result = kernel(HOST, last, b, c)
        assert_same(result, last * b - c)
        assert result.strides == last.strides


@pytest.mark.parametrize("dtype", ["clongdouble", "M8[s]", "m8[s]", "O", ">f4", "f2"])
def test_a_dtype_that_is_not_listed_is_never_compiled(dtype):
    def compiles(dtype):
        add, single = Elementwise("add", dtype), np.dtype("float32")
        return [
            can_compile(add, [dtype, dtype]),
            can_compile(Elementwise("cast", single), [dtype]),
            can_compile(Elementwise("cast", dtype), [single]),
            can_compile(Reduce("add", (0,)), [dtype]),
            handwritten_kernel(Contract((0, 1), (1, 2), (0, 2)), [dtype, dtype]),
            can_compile(Reduce("add", (0,)), [dtype], on_gpu=True),
        ]

    assert all(compiles(np.dtype("float32")))
    assert not any(compiles(dtype := np.dtype(dtype)))
    assert bool(_as_fused(Elementwise("add", dtype), (dtype, dtype))) == (dtype == "f2")  # on a GPU


def test_the_ops_that_claim_a_hand_written_kernel_are_those_that_have_one():
    def below(base):
        return {base}.union(*map(below, base.__subclasses__()))

    claiming = {kind for kind in below(Op) if kind.handwritten and hasattr(kind, "forward")}
    assert claiming == set(KERNELS) and all(kind.kernel_dtypes for kind in claiming)
    single = np.dtype("float32")
    assert not any(handwritten_kernel(op, [single]) for op in (Reduce("multiply", (0,)), Elementwise("sin", single)))
