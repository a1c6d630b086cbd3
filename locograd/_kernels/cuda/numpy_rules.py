"""NumPy's results for the functions whose namesakes in CuPy give others. Operands have one dtype."""

from collections.abc import Callable

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.reductions.reduce import ArgReduce


def _truncated_remainder(xp: CupyNamespace, x: Array, y: Array) -> tuple[Array, Array]:
    """It is exact, unlike CuPy's ``floor(x / y)``; and where flooring takes one more `y` than truncating."""
    rest = xp.fmod(x, y)
    return rest, (rest != 0) & ((rest < 0) != (y < 0))


def _remainder(xp: CupyNamespace, x: Array, y: Array) -> Array:
    rest, one_more = _truncated_remainder(xp, x, y)
    return xp.copysign(xp.where(one_more, rest + y, rest), y)


def _floor_divide(xp: CupyNamespace, x: Array, y: Array) -> Array:
    rest, one_more = _truncated_remainder(xp, x, y)
    nearly, ratio = (x - rest) / y - one_more, x / y
    whole = xp.floor(nearly)
    return xp.where(y == 0, ratio, xp.copysign(whole + (nearly - whole > 0.5), ratio))


def _fmod(xp: CupyNamespace, x: Array, y: Array) -> Array:
    """CuPy's goes through float64."""
    rest = xp.remainder(x, y)
    return xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _power(xp: CupyNamespace, x: Array, y: Array) -> Array:
    xp.refuse(y < 0, y, lambda _: ValueError("Integers to negative integer powers are not allowed."))
    return xp.power(x, y)


def _shift_count(xp: CupyNamespace, y: Array) -> tuple[Array, Array]:
    """Which counts C++ defines a shift for, and all counts with the largest such in place of the others."""
    largest = 8 * y.dtype.itemsize - 1
    defined = (y >= 0) & (y <= largest)
    return defined, xp.where(defined, y, largest)


def _left_shift(xp: CupyNamespace, x: Array, y: Array) -> Array:
    defined, count = _shift_count(xp, y)
    return xp.where(defined, x << count, 0)


def _right_shift(xp: CupyNamespace, x: Array, y: Array) -> Array:
    defined, count = _shift_count(xp, y)
    return xp.where(defined | (x < 0), x >> count, 0)


_Rule = Callable[[CupyNamespace, Array, Array], Array]
_OF_FLOATS: dict[str, _Rule] = {"remainder": _remainder, "floor_divide": _floor_divide}
_OF_INTEGERS: dict[str, _Rule] = {
    "fmod": _fmod,
    "power": _power,
    "left_shift": _left_shift,
    "right_shift": _right_shift,
}


def elementwise(op: Elementwise, xp: CupyNamespace, *operands: Array) -> Array:
    rule = (_OF_INTEGERS if op.dtype.kind in "iu" else _OF_FLOATS).get(op.function)
    return rule(xp, *operands).astype(op.dtype, copy=False) if rule else op.forward(xp, *operands)


def arg_reduce(op: ArgReduce, xp: CupyNamespace, x: Array) -> Array:
    """Of several NaNs, CuPy points at whichever its threads meet first."""
    best = op.forward(xp, x)
    if x.dtype.kind != "f":
        return best
    missing = xp.isnan(x)
    return xp.where(missing.any(op.axis, keepdims=True), missing.argmax(op.axis, keepdims=True), best)
