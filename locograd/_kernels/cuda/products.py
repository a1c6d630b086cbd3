"""Matrix products on a GPU. They keep a gradient's zeros without asking the device whether all is finite."""

from functools import cache, partial
from itertools import pairwise

from locograd._backends.cuda import CupyNamespace
from locograd._backends.cuda.cublas import Matrices
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT32, FLOATS, DType
from locograd._kernels.cuda.compiler import blocks_for, declared, every_element, kernel_source, launch, steps_of
from locograd._kernels.cuda.expressions import loaded, stored, stored_type
from locograd._ops.linalg.contract import Contract
from locograd._ops.linalg.matrices import NEITHER, Gradients, matrix_product

_LONGEST = (1 << 31) - 1  # that cuBLAS takes, of an axis or a stride


def gemm(xp: CupyNamespace, a: Array, b: Array, out: Array = None, tf32: bool = False) -> Array:
    """``a @ b`` for stacks of matrices of one dtype. For half types, `out` may be of float32."""
    if out is None:
        out = xp.empty(_product_shape(a, b), a.dtype)
    if not out.size or not a.shape[-1]:
        out.fill(0)
    elif a.dtype not in FLOATS or max(*a.shape, *b.shape) > _LONGEST:
        out[...] = xp.matmul(a, b)
    else:
        xp.cublas().multiply(_stack(xp, a, out.shape[:-2]), _stack(xp, b, out.shape[:-2]), out, tf32)
    return out


def _product_shape(a: Array, b: Array) -> Shape:
    return (*(a if a.ndim >= b.ndim else b).shape[:-2], a.shape[-2], b.shape[-1])


def _stack(xp: CupyNamespace, x: Array, batch: Shape) -> Matrices:
    """`x` as cuBLAS reads it: where it lies if its strides allow, or else a copy."""
    if x.shape[:-2] != batch:
        x = xp.broadcast_to(x, (*batch, *x.shape[-2:]))
    (rows, columns), (*between, down, across) = x.shape[-2:], steps_of(x)
    stacked = [(length, step) for length, step in zip(batch, between, strict=True) if length > 1]
    stride = stacked[-1][1] if stacked else 0
    if stride >= 0 and all(outer == length * step for (_, outer), (length, step) in pairwise(stacked)):
        for by_columns, (count, step), (length, unit) in [
            (False, (rows, down), (columns, across)),
            (True, (columns, across), (rows, down)),
        ]:
            if (length == 1 or unit == 1) and (count == 1 or length <= step <= _LONGEST):
                return Matrices(x, by_columns, length if count == 1 else step, stride)
    return Matrices(x.copy(), False, columns, rows * columns)


def on_tensor_cores(xp: CupyNamespace, a: Array, b: Array, gradients: Gradients, dtype: DType) -> Array:
    """`matrix_product` of a half type, or in TF32, with a result of `dtype`."""
    result = gemm(xp, a, b, xp.empty(_product_shape(a, b), dtype), tf32=a.dtype == FLOAT32)
    if gradients != NEITHER and result.size:
        recompute_nans(xp, result, a, b, gradients)
    return result


def contract(op: Contract, xp: CupyNamespace, a: Array, b: Array, *, dtype: DType) -> Array:
    return op.by_matrices(partial(on_tensor_cores, dtype=dtype), xp, a, b)


def plain_product(xp: CupyNamespace, a: Array, b: Array, dtype: DType, tensor_cores: bool) -> Array:
    return on_tensor_cores(xp, a, b, NEITHER, dtype) if tensor_cores else matrix_product(xp, a, b)


def add_term(x: str, y: str, gradients: Gradients) -> str:
    """A statement that adds ``x * y`` to `total`, unless that counts as zero."""
    first, second = (
        f"({p} == 0 && ({int(own)} || {q} == {q}))" for own, p, q in zip(gradients, (x, y), (y, x), strict=True)
    )
    return f"if ({int(gradients == NEITHER)} || !({first} || {second})) total += {x} * {y};"


@cache
def _source(dtype: DType, operands: DType, ndim: int, gradients: Gradients) -> str:
    """Each axis of the result has a length, and a stride in each operand."""
    kind, axes = stored_type(operands), range(ndim)
    numbers = ["count", "depth", "a_step", "b_step", *(f"{name}{axis}" for name in "nab" for axis in axes)]
    return kernel_source(
        [f"{stored_type(dtype)}* result", f"const {kind}* a", f"const {kind}* b", *declared(numbers)],
        [
            every_element(),
            f"if (!is_nan({loaded('result[at]', dtype)})) continue;",
            "long long rest = at, i = 0, j = 0;",
            *(f"i += rest % n{axis} * a{axis}; j += rest % n{axis} * b{axis}; rest /= n{axis};" for axis in axes[::-1]),
            "double total = 0;",
            "for (long long k = 0; k < depth && !is_nan(total); k++) {",
            f"const double x = {loaded('a[i + k * a_step]', operands)}, y = {loaded('b[j + k * b_step]', operands)};",
            add_term("x", "y", gradients),
            "}",
            f"result[at] = {stored('total', dtype)};",
            "}",
        ],
    )


def recompute_nans(xp: CupyNamespace, result: Array, a: Array, b: Array, gradients: Gradients) -> None:
    """Sum each NaN of `result`, which is contiguous, again without the terms that count as zero."""
    *left, a_step = _broadcast_steps(a, result.ndim)
    *right, b_step, column = _broadcast_steps(b, result.ndim)
    numbers = (result.size, a.shape[-1], a_step, b_step, *result.shape, *left, 0, *right, 0, column)
    source = _source(result.dtype, a.dtype, result.ndim, gradients)
    launch(xp, source, blocks_for(result.size // 4 + 1), (result, a, b), numbers)


def _broadcast_steps(array: Array, ndim: int) -> list[int]:
    return [0] * (ndim - array.ndim) + steps_of(array)
