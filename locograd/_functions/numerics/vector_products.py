"""Inner, cross and Kronecker products."""

from typing import Any

from locograd._base.errors import ShapeError
from locograd._functions import manipulation, products
from locograd._functions.arranging.operands import as_tensor, conjugated
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._tensor.tensor import Tensor


@array_function(positional)
def inner(a: Any, b: Any) -> Tensor:
    """The sum of products over the last axis of each."""
    x, y = as_tensor(a), as_tensor(b)
    return products.tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@array_function(positional)
def vdot(a: Any, b: Any, /) -> Tensor:
    """The dot product of the flattened tensors, with `a` conjugated."""
    x, y = conjugated(a), as_tensor(b)
    return products.tensordot(x, y, x.ndim) if x.shape == y.shape else products.dot(x.ravel(), y.ravel())


@array_function(positional)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, with `x1` conjugated. The other axes broadcast."""
    x, y = (manipulation.moveaxis(operand, axis, -1) for operand in (conjugated(x1), as_tensor(x2)))
    return (x[..., None, :] @ y[..., None])[..., 0, 0]


def _matrices(name: str, a: Any) -> Tensor:
    if (x := as_tensor(a)).ndim < 2:
        raise ShapeError(f"{name}: shape {x.shape} is not that of a matrix, or of a stack of them")
    return x


@array_function(positional)
def matvec(x1: Any, x2: Any, /) -> Tensor:
    """Matrices times the vectors along the last axis of `x2`."""
    return (_matrices("matvec", x1) @ as_tensor(x2)[..., :, None])[..., 0]


@array_function(positional)
def vecmat(x1: Any, x2: Any, /) -> Tensor:
    """The vectors along the last axis of `x1`, conjugated, times matrices."""
    return (conjugated(x1)[..., None, :] @ _matrices("vecmat", x2))[..., 0, :]


@array_function(positional)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross products of vectors of three elements. `axis` stands for all three of the others."""
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis, axis, axis)
    x, y = manipulation.moveaxis(a, axisa, 0), manipulation.moveaxis(b, axisb, 0)
    if (len(x), len(y)) != (3, 3):
        raise ShapeError(f"cross needs vectors of three elements, not of {len(x)} and {len(y)}")
    return manipulation.stack([x[i] * y[j] - x[j] * y[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


@array_function(positional)
def kron(a: Any, b: Any) -> Tensor:
    """The Kronecker product: a block for each element of `a`, which is that element times `b`."""
    x, y = as_tensor(a), as_tensor(b)
    outer, within = ((1,) * (max(x.ndim, y.ndim) - part.ndim) + part.shape for part in (x, y))
    blocks = x.reshape([n for m in outer for n in (m, 1)]) * y.reshape([n for m in within for n in (1, m)])
    return blocks.reshape([m * n for m, n in zip(outer, within, strict=True)])
