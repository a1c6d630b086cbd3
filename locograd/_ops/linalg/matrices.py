"""The batched matrix product on chunks, which every op that multiplies matrices calls.

A long sum in float32 is taken in blocks, which are added in float64. And an operand may be a gradient, whose zeros give
zero even against NaN or an infinity, as in `mul_no_nan`. An infinite gradient gives zero against a zero too.
"""

from collections.abc import Iterator
from math import inf, nan
from typing import TypeAlias

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES, FLOAT32, SINGLES, double_of

Gradients: TypeAlias = tuple[bool, bool]  # whether each operand of a product is one
NEITHER: Gradients = (False, False)
FIRST: Gradients = (True, False)

# Terms that BLAS adds in one call. Between matrices it sums in blocks itself, but along a vector one by one.
_MATRIX_BLOCK, _VECTOR_BLOCK = 1 << 14, 1 << 10
_SMALL_RESULT = 256  # numbers, for which OpenBLAS adds one by one too, with AVX-512
_HOLDS_GIL, _WORTH_RELEASING = 500, 1 << 16  # numbers in a result, and in its operands
_MANY_COLUMNS = 32  # with these, BLAS takes several terms of a vector at a time
_CHECKED_WHOLE = 1 << 13  # numbers, which cost less than a second call


def matrix_product(xp: Namespace, a: Array, b: Array, gradients: Gradients = NEITHER) -> Array:
    """``a @ b``. The leading axes of one operand are those of the result, and the other's broadcast to them."""
    if xp.on_device and a.dtype in COMPLEXES and gradients != NEITHER:
        return _by_parts(xp, a, b, gradients)
    result = _matmul(xp, a, b)
    if gradients == NEITHER or not result.size:
        return result
    if xp.on_device:
        xp.recompute_nans(result, a, b, gradients)  # looking at the result would wait for the device
    elif not of_finite_operands(xp, result):
        return (_by_parts if a.dtype in COMPLEXES else _without_zero_terms)(xp, a, b, gradients)
    return result


def _by_parts(xp: Namespace, a: Array, b: Array, gradients: Gradients) -> Array:
    """A complex product as four real ones, which respect the zeros of gradients."""
    (rr, ri), (ir, ii) = ([matrix_product(xp, x, y, gradients) for y in (b.real, b.imag)] for x in (a.real, a.imag))
    result = xp.empty(rr.shape, a.dtype)
    result.real[...], result.imag[...] = rr - ii, ri + ir
    return result


def of_finite_operands(xp: Namespace, product: Array) -> bool:
    """What is not finite in an operand spoils a whole row or column, so the first column and row show it."""
    if product.size <= _CHECKED_WHOLE:
        return is_finite(xp, product)
    return is_finite(xp, product[..., 0, :]) and is_finite(xp, product[..., 0])


def is_finite(xp: Namespace, array: Array) -> bool:
    return bool(xp.count_nonzero(xp.isfinite(array)) == array.size)  # on few numbers, twice as fast as `all`


def _matmul(xp: Namespace, a: Array, b: Array) -> Array:
    (m, k), n = a.shape[-2:], b.shape[-1]
    a, b = _for_blas(xp, a), _for_blas(xp, b)
    block = _VECTOR_BLOCK if 1 in (m, n) or m * n <= _SMALL_RESULT else _MATRIX_BLOCK
    if k > (4 if max(m, n) >= _MANY_COLUMNS else 2) * block and a.dtype in SINGLES:
        return _in_blocks(xp, a, b, block)
    result = xp.empty((*(a if a.ndim >= b.ndim else b).shape[:-2], m, n), a.dtype)
    if k != 1 or xp.on_device:
        (xp.dot if not xp.on_device and _would_hold_gil(a, b, result) else xp.gemm)(a, b, out=result)
        return result
    xp.multiply(a, b, out=result)  # NumPy's matmul is slow at outer products
    if a.dtype.kind == "f" and not (a.all() and b.all()):
        result += 0  # a sum starts from 0.0, so it is never -0.0
    return result


def _would_hold_gil(a: Array, b: Array, result: Array) -> bool:
    """NumPy's `matmul` does for a small result, however long its sums. `dot` never does, but copies strided views."""
    is_long = result.ndim == 2 and result.size <= _HOLDS_GIL and a.size + b.size >= _WORTH_RELEASING
    return bool(is_long and a.dtype.char in "fd" and a.dtype == b.dtype and a.flags.forc and b.flags.forc)


def _in_blocks(xp: Namespace, a: Array, b: Array, block: int) -> Array:
    """The products of all blocks together are smaller than an operand, unless the result is `block` square."""
    count, rest = divmod(a.shape[-1], block)
    left = a[..., rest:].reshape(*a.shape[:-1], count, block).swapaxes(-2, -3)
    right = b[..., rest:, :].reshape(*b.shape[:-2], count, block, b.shape[-1])
    total = xp.gemm(left, right).sum(-3, dtype=double_of(a.dtype))
    if rest:
        total += xp.gemm(a[..., :rest], b[..., :rest, :])
    return total.astype(a.dtype)


def _for_blas(xp: Namespace, matrices: Array) -> Array:
    """BLAS takes only matrices with one unit stride; NumPy multiplies the others with a slow loop."""
    if xp.on_device:  # its `gemm` sees to it
        return matrices
    if (flags := matrices.flags).aligned and (flags.c_contiguous or (flags.f_contiguous and matrices.ndim == 2)):
        return matrices
    strides = [s for s, length in zip(matrices.strides[-2:], matrices.shape[-2:], strict=True) if length > 1]
    usable = not strides or min(strides) == matrices.itemsize
    return matrices if usable and flags.aligned else xp.copy_of(matrices)


def _without_zero_terms(xp: Namespace, a: Array, b: Array, gradients: Gradients) -> Array:
    """The product of the finite numbers, plus NaN or an infinity wherever some term is one."""
    finite_a, finite_b = xp.isfinite(a), xp.isfinite(b)
    result = _matmul(xp, xp.where(finite_a, a, 0), xp.where(finite_b, b, 0))
    depth = a.shape[-1]
    clean = finite_a.all(-2).reshape(-1, depth).all(0) & finite_b.all(-1).reshape(-1, depth).all(0)
    for left, right, value in _terms_not_finite(xp, a[..., ~clean], b[..., ~clean, :], gradients):
        if left.any() and right.any():
            result[xp.matmul(left.astype(FLOAT32), right.astype(FLOAT32)) > 0] += value
    return result


def _terms_not_finite(xp: Namespace, a: Array, b: Array, gradients: Gradients) -> Iterator[tuple[Array, Array, float]]:
    """Masks of the two operands, and the product of any two numbers that they mark."""
    yield xp.isnan(a), (b != 0) | (not gradients[1]), nan
    yield (a != 0) | (not gradients[0]), xp.isnan(b), nan
    for infinity in (inf, -inf):
        yield a == infinity, b > 0, infinity
        yield a == infinity, b < 0, -infinity
        yield a > 0, b == infinity, infinity
        yield a < 0, b == infinity, -infinity
