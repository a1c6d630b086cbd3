"""Keeps a gradient's zeros through a matrix product on a GPU, without asking the device whether all is finite."""

from functools import cache

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._kernels.cuda.compiler import EVERY_ELEMENT, THREADS, blocks_for, compile_kernel, kernel_source
from locograd._kernels.cuda.expressions import c_type
from locograd._ops.linalg.matrices import Gradients


@cache
def _source(dtype: DType, ndim: int, gradients: Gradients) -> str:
    """Each axis of the result has a length, and a stride in each operand."""
    kind, axes = c_type(dtype), range(ndim)
    numbers = ["count", "depth", "a_step", "b_step", *(f"{name}{axis}" for name in "nab" for axis in axes)]
    first, second = map(int, gradients)
    return kernel_source(
        [f"{kind}* result", f"const {kind}* a", f"const {kind}* b", *(f"long long {name}" for name in numbers)],
        [
            EVERY_ELEMENT,
            "if (result[at] == result[at]) continue;",
            "long long rest = at, i = 0, j = 0;",
            *(f"i += rest % n{axis} * a{axis}; j += rest % n{axis} * b{axis}; rest /= n{axis};" for axis in axes[::-1]),
            "double total = 0;",
            "for (long long k = 0; k < depth && total == total; k++) {",
            "const double x = a[i + k * a_step], y = b[j + k * b_step];",
            f"if (!(x == 0 && ({first} || y == y)) && !(y == 0 && ({second} || x == x))) total += x * y;",
            "}",
            f"result[at] = ({kind})total;",
            "}",
        ],
    )


def recompute_nans(xp: CupyNamespace, result: Array, a: Array, b: Array, gradients: Gradients) -> None:
    """Sum each NaN of `result`, which is contiguous, again without the terms that count as zero."""
    *left, a_step = _steps(a, result.ndim)
    *right, b_step, column = _steps(b, result.ndim)
    numbers = (result.size, a.shape[-1], a_step, b_step, *result.shape, *left, 0, *right, 0, column)
    kernel = compile_kernel(xp, _source(result.dtype, result.ndim, gradients))
    kernel((blocks_for(result.size),), (THREADS,), (result, a, b, *map(np.int64, numbers)))


def _steps(array: Array, ndim: int) -> list[int]:
    return [0] * (ndim - array.ndim) + [stride // array.dtype.itemsize for stride in array.strides]
