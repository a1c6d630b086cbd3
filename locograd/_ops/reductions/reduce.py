"""Reductions along axes. All keep the reduced axes, with length one."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nan, prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import COMPLEXES, FLOAT64, INT64, SINGLES, DType, accumulator, double_of
from locograd._base.errors import ShapeError
from locograd._graph import KERNEL_NUMBERS, Fusion, Node, Op, Signature, Spec, apply, trait
from locograd._ops.layout import detach, layout_like
from locograd._ops.math.elementwise import add, call, cast, divide, mul_no_inf, mul_no_nan, multiply, subtract, where
from locograd._ops.math.singular import straight_through
from locograd._ops.movement.shape import along_axis, broadcast, reshape
from locograd._ops.reductions.scaled import ldexp, scaled_product, split_product
from locograd._ops.sources import iota

NARROW_TERMS = 128  # float32 numbers that may be added one after another: the error stays below 4e-6 of their size
_GPU_NARROW_TERMS = 1 << 13  # there many threads share a sum
_NUMPY_BUFFER = 8192  # elements, beyond which it may add one sum after another

_METHODS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}


def sum_axes(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    """The sum along `axes`. NumPy adds pairwise only along contiguous memory, so other long sums use float64."""
    terms = prod([x.shape[axis] for axis in axes])
    if x.dtype not in SINGLES or terms <= (_GPU_NARROW_TERMS if xp.on_device else NARROW_TERMS):
        return x.sum(axes, keepdims=True).astype(x.dtype, copy=False)
    ordered, wide = x.transpose([*(axis for axis in range(x.ndim) if axis not in axes), *axes]), double_of(x.dtype)
    if xp.on_device or not (ordered.flags.c_contiguous and x.flags.aligned):
        return x.sum(axes, wide, keepdims=True).astype(x.dtype)
    if terms <= _NUMPY_BUFFER * NARROW_TERMS:
        return x.sum(axes, keepdims=True)
    rows, whole = ordered.reshape(-1, terms), terms // _NUMPY_BUFFER
    sums = rows[:, : whole * _NUMPY_BUFFER].reshape(len(rows), whole, _NUMPY_BUFFER).sum(2)
    total = sums.sum(1, wide) + rows[:, whole * _NUMPY_BUFFER :].sum(1)
    return total.astype(x.dtype).reshape([1 if axis in axes else length for axis, length in enumerate(x.shape)])


def _need_elements(name: str, x: Spec, axes: tuple[int, ...]) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"{name}: shape {x.shape} has no elements along axes {axes}")


@dataclass(frozen=True)
class Reduce(Op):
    """Folds `axes` with the elementwise function `combine`."""

    combine: str
    axes: tuple[int, ...]
    reduces = True
    kernel_dtypes = KERNEL_NUMBERS

    @trait
    def linear(self) -> bool:
        return self.combine == "add"

    @trait
    def fusion(self) -> Fusion:
        return Fusion("reduce", self.combine, self.axes)

    def kernel_takes(self, operands: Sequence[DType]) -> bool:
        return super().kernel_takes(operands) or (self.combine == "add" and operands[0] in COMPLEXES)

    @property
    def name(self) -> str:
        return _METHODS[self.combine]

    def signature(self, x: Spec) -> Signature:
        if self.combine in ("maximum", "minimum"):
            _need_elements(self.name, x, self.axes)
        return Signature.reduction(x, self.axes, self.combine)

    def forward(self, xp: Namespace, x: Array) -> Array:
        if self.combine == "add":
            return sum_axes(xp, x, self.axes)
        if self.combine == "multiply" and x.dtype.kind == "f":
            return scaled_product(xp, x, self.axes).rounded(xp, x.dtype)
        return getattr(x, self.name)(self.axes, keepdims=True).astype(x.dtype, copy=False)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        if self.combine == "add":
            return (layout_like(broadcast(grad, x.shape), x.spec),)
        if self.combine == "multiply":
            others = _complex_product_of_others if x.dtype in COMPLEXES else _product_of_others
            return (mul_no_inf(grad, others(x, self.axes)),)
        chosen = call("logical_or", call("equal", x, out), call("isnan", x))
        ties = reduce("add", cast(chosen, INT64), self.axes)
        return (where(chosen, divide(grad, cast(ties, accumulator(grad.dtype))), 0),)


def _complex_product_of_others(x: Node, axes: tuple[int, ...]) -> Node:
    is_zero = call("equal", x, 0)
    plain, zero, count = where(is_zero, 1, x), where(is_zero, x, 0), cast(is_zero, INT64)
    zeros = subtract(reduce("add", count, axes), count)
    # A single other zero stays in the formula, as a sum, for the second derivative.
    single = where(call("equal", zeros, 1), subtract(reduce("add", zero, axes), zero), 0)
    return multiply(divide(reduce("multiply", plain, axes), plain), where(zeros, single, 1))


def _product_of_others(x: Node, axes: tuple[int, ...]) -> Node:
    """Zeros, infinities and NaN are set apart, since they cannot be divided out."""

    def sum_of_others(terms: Node) -> Node:
        return subtract(reduce("add", terms, axes), terms)

    def others_that(test: Node) -> Node:
        return sum_of_others(cast(test, INT64))

    is_zero, is_infinite, is_nan = call("equal", x, 0), call("isinf", x), call("isnan", x)
    plain = where(call("logical_or", is_zero, is_nan), 1, where(is_infinite, call("sign", detach(x)), x))
    (mantissa, exponent), (_, own) = split_product(plain, axes), split_product(detach(plain), ())
    ratio = divide(mantissa, ldexp(cast(plain, FLOAT64), call("negative", own)))
    # A single other zero stays in the formula, as a sum, for the second derivative.
    zeros = others_that(is_zero)
    single = where(call("equal", zeros, 1), sum_of_others(where(is_zero, x, 0)), 0)
    finite = cast(ldexp(multiply(ratio, where(zeros, single, 1)), subtract(exponent, own)), x.dtype)
    infinite = multiply(call("sign", multiply(ratio, call("equal", zeros, 0))), inf)
    value = where(others_that(is_nan), nan, where(others_that(is_infinite), cast(infinite, x.dtype), finite))
    # So does a single other that is not finite. Where there are more, no slope is finite.
    is_odd = call("logical_or", is_infinite, is_nan)
    odd = reduce("add", where(is_odd, where(call("less", x, 0), call("negative", x), x), 0), axes)
    odd = where(call("greater", reduce("add", cast(is_odd, INT64), axes), 1), multiply(odd, nan), odd)
    return straight_through(value, multiply(finite, where(others_that(is_odd), odd, 1)))


@dataclass(frozen=True)
class LogSumExp(Op):
    """log(sum(exp(x))), without overflow."""

    axes: tuple[int, ...]
    reduces = real_only = True
    name = "logsumexp"

    def signature(self, x: Spec) -> Signature:
        _need_elements(self.name, x, self.axes)
        return Signature.reduction(x, self.axes, "logaddexp")

    def forward(self, xp: Namespace, x: Array) -> Array:
        peak = x.max(self.axes, keepdims=True)
        peak = xp.where(xp.isfinite(peak), peak, 0)  # a fully masked chunk must give -inf, not NaN
        return xp.log(sum_axes(xp, xp.exp(x - peak), self.axes)) + peak

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (mul_no_nan(grad, call("exp", subtract(x, out))),)


@dataclass(frozen=True)
class ArgReduce(Op):
    """argmax or argmin along an unchunked axis."""

    function: str
    axis: int
    reduces = True

    @property
    def name(self) -> str:
        return self.function

    def signature(self, x: Spec) -> Signature:
        _need_elements(self.function, x, (self.axis,))
        return Signature.reduction(x, (self.axis,), None, INT64)

    def forward(self, xp: Namespace, x: Array) -> Array:
        return getattr(x, self.function)(self.axis, keepdims=True).astype(INT64, copy=False)


def reduce(combine: str, x: Node, axes: tuple[int, ...]) -> Node:
    if not axes:
        return x
    return cast(apply(Reduce(combine, tuple(sorted(axes))), cast(x, accumulator(x.dtype))), x.dtype)


def logsumexp(x: Node, axes: tuple[int, ...]) -> Node:
    return cast(apply(LogSumExp(axes), cast(x, accumulator(x.dtype))), x.dtype)


def arg_reduce(function: str, x: Node, *axes: int) -> Node:
    """The first best position, counted in C order over `axes`, which are one or all."""
    _need_elements(function, x.spec, axes)
    x = cast(x, accumulator(x.dtype))
    if len(axes) == 1 and not x.spec.splits(axes[0]):
        return apply(ArgReduce(function, axes[0]), x)
    if not x.spec.is_chunked:
        return reshape(apply(ArgReduce(function, 0), reshape(x, [x.spec.size])), [1] * x.ndim)
    # Two reductions need no gathering: the best value, then the first place that has it.
    best = reduce("maximum" if function == "argmax" else "minimum", x, axes)
    chosen = call("logical_or", call("equal", x, best), call("isnan", x))
    positions, *others = (along_axis(iota(x.shape[axis]), axis, x.ndim) for axis in axes)
    for other in others:
        positions = add(multiply(positions, other.shape[0]), other)
    return reduce("minimum", where(chosen, positions, x.spec.size), axes)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo the broadcasting of `shape` to the shape of `x`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis in range(x.ndim) if padded[axis] == 1 and x.shape[axis] != 1)
    return reshape(reduce("add", x, axes), shape)
