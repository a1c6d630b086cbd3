"""Elementwise functions. One row of `FUNCTIONS`, at the end, gives a function's value, kernel source and gradient.

In the gradient rules, `g` is the gradient of the result and `z` the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import (
    BOOL,
    COMPLEX128,
    COMPLEXES,
    FLOAT64,
    INT64,
    DType,
    accumulator,
    as_dtype,
    bfloat16,
    complex_dtype,
    real_dtype,
)
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._graph import KERNEL_NUMBERS, Axis, Fusion, Node, Op, Signature, Spec, apply, trait
from locograd._ops.math.erf import erf
from locograd._ops.sources import literal

Operand: TypeAlias = Node | bool | int | float | complex  # Python numbers are weakly typed, as in NumPy 2

# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x**3), in which nothing cancels.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_ERF_SLOPE = 2 / math.sqrt(math.pi)

# The functions that a CPU's fused kernels compute for complex values too, with their costs in additions.
_PAIRED_COSTS = {
    **dict.fromkeys(("cast", "where", "complex", "real", "imag", "conjugate", "positive", "negative"), 1),
    **dict.fromkeys(("add", "subtract", "equal", "not_equal", "isnan", "isinf", "isfinite"), 1),
    **dict.fromkeys(("multiply", "square", "mul_no_nan", "mul_no_inf", "mul_or_zero"), 2),
    "absolute": 8,
    "divide": 12,
    "sign": 16,
    "exp": 32,
}


class WeakNode(Node):
    """A Python number that was passed to a jitted function. It is weakly typed still."""

    __slots__ = ()


@dataclass(frozen=True)
class Function:
    """The record of one elementwise function.

    `source` is its expression in fused kernels, over operands ``{0}``, ``{1}`` and the result's type ``{T}``; a number
    takes the type of what it meets. It gives exactly what `forward` gives, whereas an `approximation` may differ in the
    last few bits. Without either, the function is not fused. `backward` takes the gradient, the result and the
    operands. A function that NumPy lacks has a `forward`, and promotes dtypes like the ufunc `typed_as`. `singular`
    takes what `backward` takes, and gives the places where differentiating that rule could give a wrong zero, or None
    if there can be none.

    For complex operands `backward` is the plain transpose, so a holomorphic function's rule is that for reals.
    """

    source: str | None = None
    backward: Callable[..., Sequence[Node | None]] | None = None
    forward: Callable[..., Array] | None = None
    typed_as: str | None = None
    approximation: str | None = None
    singular: Callable[..., Node | None] | None = None
    poles: tuple[int, ...] = ()  # the trait of `Op`
    real_only: bool = False  # likewise; NumPy's own ufuncs need not say so

    @property
    def expression(self) -> str | None:
        return self.source or self.approximation


def broadcast_axes(name: str, shapes: Sequence[Shape]) -> tuple[Shape, tuple[tuple[Axis, ...], ...]]:
    """The shape that `shapes` broadcast to, and their axes labelled by its axes' numbers."""
    ndim = max(map(len, shapes))
    result = [1] * ndim
    for shape in shapes:
        for axis, length in enumerate(shape, ndim - len(shape)):
            if length != 1 and result[axis] not in (1, length):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"{name}: shapes {listed} do not broadcast: {result[axis]} != {length}")
            if length != 1:
                result[axis] = length
    labels = tuple(
        tuple(axis if length == result[axis] else None for axis, length in enumerate(shape, ndim - len(shape)))
        for shape in shapes
    )
    return tuple(result), labels


@dataclass(frozen=True)
class Elementwise(Op):
    """Applies a function of the table to operands that were already cast to the dtypes it takes."""

    function: str
    dtype: DType
    elementwise = True
    kernel_dtypes = KERNEL_NUMBERS | {BOOL, bfloat16}

    @trait
    def fusion(self) -> Fusion:
        row = FUNCTIONS[self.function]
        cost = 1 if row.source else 8 if self.dtype.itemsize == 4 else 32
        if self.dtype in COMPLEXES or not row.expression:
            cost = _PAIRED_COSTS.get(self.function, 0)
        return Fusion("map", self.function, cost=cost) if cost else Fusion()

    @trait
    def poles(self) -> tuple[int, ...]:
        return FUNCTIONS[self.function].poles

    @trait
    def real_only(self) -> bool:
        return FUNCTIONS[self.function].real_only

    @trait
    def copies(self) -> bool:
        return self.function in ("cast", "nextafter")

    @property
    def ufunc(self) -> Callable[..., Array] | None:
        """NumPy's function, if `forward` only calls that and converts the result."""
        return None if FUNCTIONS[self.function].forward else getattr(np, self.function)

    def kernel_takes(self, operands: Sequence[DType]) -> bool:
        dtypes = self.kernel_dtypes | COMPLEXES if self.function in _PAIRED_COSTS else self.kernel_dtypes
        if bfloat16 in (self.dtype, *operands) and not COMPLEXES.isdisjoint((self.dtype, *operands)):
            return False
        # Signed and unsigned 64-bit integers are compared as they are, with no type that holds both.
        return {self.dtype, *operands} <= dtypes and (self.function == "where" or len(set(operands)) == 1)

    @property
    def name(self) -> str:
        return self.function

    def signature(self, *operands: Spec) -> Signature:
        shape, labels = broadcast_axes(self.function, [operand.shape for operand in operands])
        return Signature(labels, tuple(range(len(shape))), shape, self.dtype)

    def forward(self, xp: Namespace, *operands: Array) -> Array:
        own = FUNCTIONS[self.function].forward
        result = own(xp, *operands) if own else getattr(xp, self.function)(*operands)
        return result.astype(self.dtype, copy=False)

    def backward(self, grad: Node, out: Node, *operands: Node) -> Sequence[Node | None]:
        rule = FUNCTIONS[self.function].backward
        return rule(grad, out, *operands) if rule else [None] * len(operands)


def call(name: str, *operands: Operand) -> Node:
    """Record the table's function `name`, with NumPy's promotion."""
    *wanted, result = _dtypes(name, tuple([_kind(operand) for operand in operands]))
    try:
        nodes = [_as_node(operand, dtype) for operand, dtype in zip(operands, wanted, strict=True)]
    except OverflowError as error:
        if result != BOOL:
            raise ArgumentError(f"{name}: {error}; convert the tensor with astype first") from None
        # NumPy compares integers with Python integers of any size.
        wide = INT64 if wanted[0].itemsize < 8 else FLOAT64
        nodes = [_as_node(operand, wide) for operand in operands]
    return apply(_record(name, result), *nodes)


_record = cache(Elementwise)  # the same object again is found in a cache without being compared


def cast(x: Node, dtype: DType) -> Node:
    """`x` in `dtype`. From complex to real it keeps the real part, which is the transpose of the way back."""
    if x.dtype in COMPLEXES and dtype not in COMPLEXES:
        x = call("not_equal", x, 0) if dtype == BOOL else real(x)
    return x if x.dtype == dtype else apply(Elementwise("cast", dtype), x)


def conj(x: Node) -> Node:
    return apply(_record("conjugate", x.dtype), x) if x.dtype in COMPLEXES else x


def real(x: Node) -> Node:
    return apply(_record("real", real_dtype(x.dtype)), x) if x.dtype in COMPLEXES else x


def imag(x: Node) -> Node:
    if x.dtype not in COMPLEXES:
        return where(call("logical_and", x, False), x, False)
    return apply(_record("imag", real_dtype(x.dtype)), x)


def make_complex(x: Operand, y: Operand) -> Node:
    """``x + 1j * y`` of real operands, with no NaN where `y` is infinite."""
    dtype = complex_dtype(promoted(x, y))
    return apply(_record("complex", dtype), *[_as_node(part, real_dtype(dtype)) for part in (x, y)])


def where(condition: Node, x: Operand, y: Operand) -> Node:
    dtype = promoted(x, y)
    return apply(Elementwise("where", dtype), cast(condition, BOOL), _as_node(x, dtype), _as_node(y, dtype))


def promoted(x: Operand, y: Operand) -> DType:
    """The dtype that NumPy promotes the two to."""
    return _dtypes("maximum", (_kind(x), _kind(y)))[-1]


def _as_node(operand: Operand, dtype: DType) -> Node:
    return cast(operand, dtype) if isinstance(operand, Node) else literal(operand, dtype)


def _kind(operand: Operand) -> Any:
    # Python's types go by name, because a dtype compares equal to them.
    if type(operand) is Node:
        return operand.form.spec.dtype
    if isinstance(operand, WeakNode):
        return ("float",) if operand.dtype == FLOAT64 else ("complex",) if operand.dtype == COMPLEX128 else ("int",)
    return BOOL if isinstance(operand, bool) else (type(operand).__name__,)


@cache
def _dtypes(name: str, kinds: tuple[Any, ...]) -> tuple[DType, ...]:
    """The dtypes of the operands and then of the result."""
    ufunc = getattr(np, FUNCTIONS[name].typed_as or name)
    half = np.dtype("float16")
    strong = [kind for kind in kinds if isinstance(kind, np.dtype)]
    # bfloat16 promotes as float16 does, except that the two meet in float32.
    stand_in = (np.dtype("float32") if half in strong else half) if bfloat16 in strong else None
    weak = {"int": int, "float": float, "complex": complex}
    asked = [weak[kind[0]] if isinstance(kind, tuple) else stand_in if kind == bfloat16 else kind for kind in kinds]
    if not strong:
        asked = [np.dtype(kind) for kind in asked]
    try:
        resolved = ufunc.resolve_dtypes((*asked, None))
    except TypeError:
        listed = " and ".join(kind[0] if isinstance(kind, tuple) else str(kind) for kind in kinds)
        raise UnsupportedTypeError(f"{name} is not defined for {listed}") from None
    return tuple(bfloat16 if stand_in is half and dtype == half else as_dtype(dtype) for dtype in resolved)


def add(x: Operand, y: Operand) -> Node:
    return call("add", x, y)


def subtract(x: Operand, y: Operand) -> Node:
    return call("subtract", x, y)


def multiply(x: Operand, y: Operand) -> Node:
    return call("multiply", x, y)


def divide(x: Operand, y: Operand) -> Node:
    return call("divide", x, y)


def mul_no_nan(grad: Node, derivative: Operand) -> Node:
    """``grad * derivative``, but zero wherever `grad` is, so that masked-out NaNs go no further."""
    return call("mul_no_nan", grad, derivative)


def mul_no_inf(grad: Node, derivative: Operand) -> Node:
    """`mul_no_nan` for a derivative whose zeros are exact, not underflows: they stop an infinite `grad`."""
    return call("mul_no_inf", grad, derivative)


def mul_or_zero(x: Node, y: Operand) -> Node:
    """``x * y``, but zero wherever either is."""
    return call("mul_or_zero", x, y)


def negative(x: Node) -> Node:
    return call("negative", x)


def _slope(derivative: Callable[[Node, Node], Operand], **fields: Any) -> Function:
    """The row of a function of one operand, from its derivative in terms of the result and the operand."""
    return Function(None, lambda g, z, x: (mul_no_nan(g, derivative(z, x)),), **fields)


def _custom(forward: Callable[..., Array], derivative: Callable[[Node, Node], Operand], approximation: str) -> Function:
    """Like `_slope`, for a function of real floats that NumPy lacks."""
    return _slope(derivative, forward=forward, typed_as="exp", approximation=approximation, real_only=True)


def _steep_at(point: float, row: Function) -> Function:
    """`row`, for a function whose slope is infinite where its operand is `point` or its negative."""
    return replace(row, singular=lambda g, z, x: call("logical_or", call("equal", x, point), call("equal", x, -point)))


def _sign_backward(g: Node, z: Node, x: Node) -> tuple[Node | None]:
    """A complex sign, ``x / abs(x)``, turns with the angle of `x`."""
    if x.dtype not in COMPLEXES:
        return (None,)
    return (mul_no_nan(make_complex(0, imag(mul_no_inf(g, z))), divide(1, _nonzero(x))),)


def _arcsinh_slope(z: Node, x: Node) -> Node:
    return divide(1, call("cosh", z) if x.dtype in COMPLEXES else call("hypot", x, 1))


def _complex(xp: Namespace, x: Array, y: Array) -> Array:
    result = xp.empty(np.broadcast_shapes(x.shape, y.shape), complex_dtype(x.dtype))
    result.real[...], result.imag[...] = x, y
    return result


def _kink(g: Node, z: Node, *operands: Node) -> Node | None:
    """What follows may smooth a kink away, as in ``abs(x) ** 2``, but only if its own slope is zero there."""
    return call("logical_and", call("equal", z, 0), call("equal", g, 0)) if g.tracked else None


def _power_singular(g: Node, z: Node, x: Node, y: Node) -> Node | None:
    known = y.payload.real if not y.ndim and isinstance(y.payload, np.ndarray) else None
    y = real(y)
    if known is not None and (known >= 2 or known in (0, 1)):
        return None
    steep = call("logical_and", call("less", y, 1), call("not_equal", y, 0))
    kinked = call("logical_and", call("logical_and", call("greater", y, 1), call("less", y, 2)), call("equal", g, 0))
    return call("logical_and", call("equal", x, 0), call("logical_or", steep, kinked))


def _one_less_square(x: Node) -> Node:
    return multiply(subtract(1, x), add(1, x))  # 1 - x * x cancels near one


def _arctan2_backward(g: Node, z: Node, y: Node, x: Node) -> tuple[Node, Node]:
    radius = _nonzero(call("hypot", x, y))
    return mul_no_nan(g, divide(divide(x, radius), radius)), mul_no_nan(g, divide(divide(negative(y), radius), radius))


def _nonzero(divisor: Node) -> Node:
    """At the origin the dividend is zero too, and the gradient is taken to be zero, as that of `absolute` is."""
    return where(call("equal", divisor, 0), 1, divisor)


def _multiply_backward(g: Node, z: Node, x: Node, y: Node) -> list[Node]:
    # Where a constant factor is zero, the product does not depend on the other at all.
    return [(mul_no_inf if other.tracked else mul_or_zero)(g, other) for other in (y, x)]


def _divide_backward(g: Node, z: Node, x: Node, y: Node) -> tuple[Node, Node]:
    return mul_no_nan(g, divide(1, y)), mul_no_nan(g, negative(divide(z, y)))


def _power_backward(g: Node, z: Node, x: Node, y: Node) -> tuple[Node, Node]:
    # The guards give the limits at x = 0, where the formulas would give 0 * inf.
    in_base = mul_no_nan(y, call("power", x, subtract(y, 1)))
    in_exponent = multiply(z, call("log", where(call("equal", x, 0), 1, x)))
    return mul_no_inf(g, in_base), mul_no_inf(g, in_exponent)


def _extremum_backward(g: Node, z: Node, x: Node, y: Node) -> tuple[Node, Node]:
    share = where(call("equal", x, y), multiply(g, 0.5), g)
    return where(call("equal", x, z), share, 0), where(call("equal", y, z), share, 0)


def _expm1(xp: Namespace, x: Array) -> Array:
    """NumPy's makes NaNs of complex infinities, for which the array API standard gives values."""
    result = xp.expm1(x)
    return xp.where(xp.isfinite(result), result, xp.exp(x) - 1) if x.dtype in COMPLEXES else result


def _logaddexp(xp: Namespace, x: Array, y: Array) -> Array:
    # NumPy's own is not vectorised. `fmax` turns the NaN of inf - inf into a gap that adds nothing.
    return xp.maximum(x, y) + xp.log1p(xp.exp(xp.fmax(-xp.abs(x - y), -math.inf)))


def _sigmoid(xp: Namespace, x: Array) -> Array:
    # Nothing cancels, and where the exponential overflows, the result is below the smallest normal number.
    return 1 / (1 + xp.exp(-x.astype(accumulator(x.dtype), copy=False)))


def _gelu(xp: Namespace, x: Array) -> Array:
    x = x.astype(accumulator(x.dtype), copy=False)
    return x * (0.5 + 0.5 * erf(xp, x * math.sqrt(0.5)))


def _gelu_slope(z: Node, x: Node) -> Node:
    below = add(0.5, multiply(0.5, call("erf", multiply(x, math.sqrt(0.5)))))
    density = multiply(call("exp", multiply(call("square", x), -0.5)), 1 / math.sqrt(2 * math.pi))
    return add(below, multiply(x, density))


def _tanh_gelu(xp: Namespace, x: Array) -> Array:
    x = x.astype(accumulator(x.dtype), copy=False)
    return x / (1 + xp.exp(x * (-_LINEAR - _CUBIC * (x * x))))


def _tanh_gelu_slope(z: Node, x: Node) -> Node:
    square = call("square", x)
    gate = call("sigmoid", multiply(x, add(_LINEAR, multiply(_CUBIC, square))))
    near = where(call("greater", square, 900), 0, x)  # the gate is flat beyond, where the cube could overflow
    growth = multiply(near, add(_LINEAR, multiply(3 * _CUBIC, call("square", near))))
    return add(gate, multiply(multiply(gate, subtract(1, gate)), growth))


def _gradient_product(name: str, source: str, vanishes: Callable[[Namespace, Array, Array], Array]) -> Function:
    """The row of ``g * d`` with zero for some of its NaNs. Where `g` is zero, it does not depend on `d`."""

    def forward(xp: Namespace, g: Array, d: Array) -> Array:
        product = g * d
        if xp.on_device or xp.count_nonzero(product != product):
            product = xp.where(vanishes(xp, g, d), 0, product)
        return product + 0  # which is never minus zero

    return Function(
        f"{{T}}(0) if {source} else {{0}} * {{1}} + 0",
        lambda g, z, x, y: (call(name, g, y), mul_or_zero(g, x)),
        forward=forward,
        typed_as="multiply",
    )


FUNCTIONS: dict[str, Function] = {
    "cast": Function("{0}", lambda g, z, x: (g,), forward=lambda xp, x: x),
    "where": Function("{1} if {0} else {2}", lambda g, z, c, x, y: (None, where(c, g, 0), where(c, 0, g))),
    "mul_no_nan": Function(
        "{0} if {0} == 0 else {0} * {1}",
        lambda g, z, x, y: (mul_no_nan(g, y), mul_or_zero(g, x)),
        forward=lambda xp, g, d: xp.where(g == 0, g, g * d),
        typed_as="multiply",
    ),
    "mul_no_inf": _gradient_product(
        "mul_no_inf", "({0} == 0) | (({1} == 0) & ({0} == {0}))", lambda xp, g, d: (g == 0) | ((d == 0) & (g == g))
    ),
    "mul_or_zero": _gradient_product("mul_or_zero", "({0} == 0) | ({1} == 0)", lambda xp, g, d: (g == 0) | (d == 0)),
    # Arithmetic
    "add": Function("{0} + {1}", lambda g, z, x, y: (g, g)),
    "subtract": Function("{0} - {1}", lambda g, z, x, y: (g, negative(g))),
    "multiply": Function("{0} * {1}", _multiply_backward),
    "divide": Function("{0} / {1}", _divide_backward, poles=(1,)),
    "floor_divide": Function(),
    "remainder": Function(None, lambda g, z, x, y: (g, mul_no_nan(g, negative(call("floor_divide", x, y))))),
    "power": Function(None, _power_backward, singular=_power_singular, poles=(0, 1)),
    "negative": Function("-{0}", lambda g, z, x: (negative(g),)),
    "positive": Function("{0}", lambda g, z, x: (g,)),
    "absolute": Function("abs({0})", lambda g, z, x: (mul_no_inf(g, conj(call("sign", x))),), singular=_kink),
    "sign": Function("{T}(1) if {0} > 0 else {T}(0) - {T}(1) if {0} < 0 else abs({0})", _sign_backward),
    "floor": Function("np.floor({0})"),  # these four are recorded for floats only
    "ceil": Function("np.ceil({0})"),
    "trunc": Function("np.trunc({0})"),
    "rint": Function("np.rint({0})"),
    "fmod": Function(None, lambda g, z, x, y: (g, mul_no_nan(g, call("rint", divide(subtract(z, x), y))))),
    "reciprocal": _slope(lambda z, x: negative(call("square", z)), poles=(0,)),
    "cbrt": _steep_at(0, _slope(lambda z, x: divide(1 / 3, call("square", z)))),
    "hypot": Function(None, lambda g, z, *xy: [mul_no_inf(g, divide(x, _nonzero(z))) for x in xy], singular=_kink),
    "copysign": Function(
        "np.copysign({0}, {1})",
        lambda g, z, x, y: (mul_no_inf(g, multiply(call("sign", x), call("sign", z))), None),
        singular=_kink,
    ),
    "nextafter": Function(None, lambda g, z, x, y: (g, None)),
    "ldexp": Function(None, lambda g, z, x, n: (call("ldexp", g, n), None)),
    "exponent": Function(forward=lambda xp, x: xp.frexp(x)[1]),
    "gcd": Function(),
    "fmax": Function("{0} if ({0} > {1}) | ({1} != {1}) else {1}", _extremum_backward),
    "fmin": Function("{0} if ({0} < {1}) | ({1} != {1}) else {1}", _extremum_backward),
    "square": Function("{0} * {0}", lambda g, z, x: (mul_no_inf(g, add(x, x)),)),
    "sqrt": _steep_at(0, Function("np.sqrt({0})", lambda g, z, x: (mul_no_nan(g, divide(0.5, z)),))),
    "maximum": Function("{0} if ({0} > {1}) | ({0} != {0}) else {1}", _extremum_backward),
    "minimum": Function("{0} if ({0} < {1}) | ({0} != {0}) else {1}", _extremum_backward),
    "relu": Function(
        "{T}(0) if {0} < 0 else {0}",
        lambda g, z, x: (where(call("less_equal", z, 0), 0, g),),
        forward=lambda xp, x: xp.maximum(x, 0),
        typed_as="positive",
        real_only=True,
    ),
    # Complex numbers
    "conjugate": Function(None, lambda g, z, x: (conj(g),)),
    "real": Function(None, lambda g, z, x: (g,), forward=lambda xp, x: x.real.copy()),
    "imag": Function(None, lambda g, z, x: (make_complex(0, negative(g)),), forward=lambda xp, x: x.imag.copy()),
    "complex": Function(None, lambda g, z, x, y: (real(g), negative(imag(g))), forward=_complex),
    # Transcendental
    "exp": _slope(lambda z, x: z, approximation="np.exp({0})"),
    "log": _slope(lambda z, x: divide(1, x), approximation="np.log({0})", poles=(0,)),
    "log1p": _slope(lambda z, x: divide(1, add(x, 1)), approximation="np.log1p({0})", poles=(0,)),
    "log2": _slope(lambda z, x: divide(1 / math.log(2), x), poles=(0,)),
    "logaddexp": Function(
        None,
        lambda g, z, *xy: [mul_no_nan(g, call("exp", subtract(x, z))) for x in xy],
        forward=_logaddexp,
        approximation="({0} if ({0} > {1}) | ({0} != {0}) else {1})"
        " + (np.log1p(np.exp(-abs({0} - {1}))) if {0} - {1} == {0} - {1} else {T}(0))",
    ),
    "sin": _slope(lambda z, x: call("cos", x)),
    "cos": Function(None, lambda g, z, x: (mul_no_inf(g, negative(call("sin", x))),)),
    "tanh": _slope(lambda z, x: subtract(1, call("square", z)), approximation="np.tanh({0})"),
    "exp2": _slope(lambda z, x: multiply(z, math.log(2))),
    "expm1": _slope(lambda z, x: call("exp", x), forward=_expm1, approximation="np.expm1({0})"),
    "log10": _slope(lambda z, x: divide(1 / math.log(10), x), poles=(0,)),
    "tan": _slope(lambda z, x: add(1, call("square", z))),
    "sinh": _slope(lambda z, x: call("cosh", x)),
    "cosh": Function(None, lambda g, z, x: (mul_no_inf(g, call("sinh", x)),)),
    "arcsin": _steep_at(1, _slope(lambda z, x: divide(1, call("sqrt", _one_less_square(x))))),
    "arccos": _steep_at(1, _slope(lambda z, x: divide(-1, call("sqrt", _one_less_square(x))))),
    "arctan": _slope(lambda z, x: divide(1, add(1, call("square", x)))),
    "arcsinh": _slope(_arcsinh_slope),
    "arccosh": _steep_at(
        1, _slope(lambda z, x: divide(1, multiply(call("sqrt", subtract(x, 1)), call("sqrt", add(x, 1)))))
    ),
    "arctanh": _slope(lambda z, x: divide(1, _one_less_square(x))),
    "arctan2": Function(None, _arctan2_backward),
    "deg2rad": _slope(lambda z, x: math.pi / 180),
    "rad2deg": _slope(lambda z, x: 180 / math.pi),
    "erf": _custom(erf, lambda z, x: multiply(_ERF_SLOPE, call("exp", negative(call("square", x)))), "erf({0})"),
    "sigmoid": _custom(_sigmoid, lambda z, x: multiply(z, subtract(1, z)), "1 / (1 + np.exp(-{0}))"),
    "gelu": _custom(_gelu, _gelu_slope, "{0} * (0.5 + 0.5 * erf({0} * 0.7071067811865476))"),
    "tanh_gelu": _custom(
        _tanh_gelu, _tanh_gelu_slope, f"{{0}} / (1 + np.exp({{0}} * ({-_LINEAR} - {_CUBIC} * ({{0}} * {{0}}))))"
    ),
    # Tests, logic and bits
    "equal": Function("{0} == {1}"),
    "not_equal": Function("{0} != {1}"),
    "less": Function("{0} < {1}"),
    "less_equal": Function("{0} <= {1}"),
    "greater": Function("{0} > {1}"),
    "greater_equal": Function("{0} >= {1}"),
    "isnan": Function("{0} != {0}"),
    "isinf": Function("np.isinf({0})"),
    "signbit": Function("np.signbit({0})"),
    "isfinite": Function("np.isfinite({0})"),
    "logical_and": Function("({0} != 0) & ({1} != 0)"),
    "logical_or": Function("({0} != 0) | ({1} != 0)"),
    "logical_xor": Function("({0} != 0) != ({1} != 0)"),
    "logical_not": Function("{0} == 0"),
    "bitwise_and": Function("{0} & {1}"),
    "bitwise_or": Function("{0} | {1}"),
    "bitwise_xor": Function("{0} ^ {1}"),
    "invert": Function("~{0}"),
    "left_shift": Function(),
    "right_shift": Function(),
}
