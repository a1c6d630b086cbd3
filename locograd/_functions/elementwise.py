"""Functions of each element."""

from collections.abc import Callable
from typing import Any

from locograd._dtypes import FLOATS
from locograd._functions.registry import registered
from locograd._graph import Node
from locograd._ops import elementwise as ops
from locograd._tensor import Tensor, node_of, operand_of


def _unary(name: str) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return Tensor(ops.call(name, operand_of(x)))

    return _named(function, name)


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return Tensor(ops.call(name, operand_of(x1), operand_of(x2)))

    return _named(function, name)


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element, with NumPy's broadcasting and dtypes."
    return registered(function)


negative, positive, absolute, sign = map(_unary, ("negative", "positive", "absolute", "sign"))
floor, square, sqrt = map(_unary, ("floor", "square", "sqrt"))
exp, log, log1p, log2 = map(_unary, ("exp", "log", "log1p", "log2"))
sin, cos, tanh = map(_unary, ("sin", "cos", "tanh"))
isnan, isfinite, logical_not, invert = map(_unary, ("isnan", "isfinite", "logical_not", "invert"))
add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, logaddexp = map(_binary, ("floor_divide", "remainder", "logaddexp"))
maximum, minimum, equal, not_equal = map(_binary, ("maximum", "minimum", "equal", "not_equal"))
less, less_equal, greater, greater_equal = map(_binary, ("less", "less_equal", "greater", "greater_equal"))
logical_and, logical_or = map(_binary, ("logical_and", "logical_or"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
left_shift, right_shift = map(_binary, ("left_shift", "right_shift"))


@registered
def power(x1: Any, x2: Any, /) -> Tensor:
    """`x1` to the power `x2`, with NumPy's broadcasting and dtypes."""
    base, exponent = operand_of(x1), operand_of(x2)
    if isinstance(base, Node) and base.dtype in FLOATS and not isinstance(exponent, Node) and exponent == 2:
        return square(x1)  # a general power is many times slower
    return Tensor(ops.call("power", base, exponent))


@registered
def where(condition: Any, x: Any, y: Any, /) -> Tensor:
    """`x` where `condition` holds, else `y`. No gradient, not even a NaN, comes from the side left out."""
    return Tensor(ops.where(node_of(condition), operand_of(x), operand_of(y)))
