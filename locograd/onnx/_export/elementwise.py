"""The export rule for elementwise ops. A function that ONNX lacks is composed of others, precisely."""

import math
from collections.abc import Callable

import numpy as np

from locograd._base.dtypes import BOOL, FLOATS, accumulator
from locograd._graph import Node
from locograd._ops.math.elementwise import Elementwise, add, call, cast, divide, multiply, subtract, where
from locograd.onnx._export.builder import GraphBuilder, Inexpressible, rule
from locograd.onnx._operators.arithmetic import BINARY, UNARY

_INT32 = np.dtype("int32")
_SHIFTS = {"left_shift": "multiply", "right_shift": "floor_divide"}
_NEWER = ("Expm1", "Log1p")  # than the opset that is written
_DIRECT = {ours: theirs for theirs, ours in (UNARY | BINARY).items() if theirs not in _NEWER} | {
    "divide": "Div",
    "erf": "Erf",
    "maximum": "Max",
    "minimum": "Min",
    "mul_no_inf": "Mul",
    "mul_no_nan": "Mul",
    "mul_or_zero": "Mul",
    "positive": "Identity",
    "power": "Pow",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "where": "Where",
}


def _is_negative(x: Node) -> Node:
    """Like ``x < 0``, but true for minus zero too."""
    return call("logical_or", call("less", x, 0), call("less", divide(1, x), 0))


def _signed_like(x: Node, sign: Node) -> Node:
    return where(_is_negative(sign), call("negative", call("absolute", x)), call("absolute", x))


def _ignoring_nan(function: str) -> Callable[[Node, Node], Node]:
    return lambda x, y: where(call("isnan", x), y, where(call("isnan", y), x, call(function, x, y)))


def _in_accumulator_dtype(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """Has `function` take half types in float32, since runtimes round their intermediate values as they please."""
    return lambda x: cast(function(cast(x, accumulator(x.dtype))), x.dtype)


def _expm1(x: Node) -> Node:
    """Kahan's formula: the rounding error of the power cancels in the quotient."""
    power = call("exp", x)
    plain = subtract(power, 1)
    corrected = where(call("equal", power, 1), x, multiply(plain, divide(x, call("log", power))))
    return where(call("less", call("absolute", x), 1), corrected, plain)


def _log1p(x: Node) -> Node:
    """Kahan's formula again: the rounding error of the sum cancels in the quotient."""
    total = add(x, 1)
    plain = call("log", total)
    corrected = where(call("equal", total, 1), x, multiply(plain, divide(x, subtract(total, 1))))
    return where(call("less", call("absolute", x), 1), corrected, plain)


def _hypot(x: Node, y: Node) -> Node:
    """Scales first, since the squares would overflow and underflow long before the result does."""
    x, y = call("absolute", x), call("absolute", y)
    larger = call("maximum", x, y)
    scale = where(call("equal", larger, 0), 1, larger)
    total = add(call("square", divide(x, scale)), call("square", divide(y, scale)))
    return where(call("logical_or", call("isinf", x), call("isinf", y)), math.inf, multiply(scale, call("sqrt", total)))


def _logaddexp(x: Node, y: Node) -> Node:
    gap = where(call("equal", x, y), 0, call("absolute", subtract(x, y)))  # infinities have no difference
    return add(call("maximum", x, y), call("log1p", call("exp", call("negative", gap))))


def _arctan2(y: Node, x: Node) -> Node:
    angle = call("absolute", call("arctan", where(call("equal", y, 0), 0, divide(y, x))))
    return _signed_like(where(_is_negative(x), subtract(math.pi, angle), angle), y)


def _tanh_gelu(x: Node) -> Node:
    inner = multiply(multiply(x, add(multiply(multiply(x, x), 0.044715), 1)), math.sqrt(2 / math.pi))
    return multiply(multiply(x, add(call("tanh", inner), 1)), 0.5)


def _remainder(x: Node, y: Node) -> Node:
    rest = call("fmod", x, y)
    return where(call("less", multiply(call("sign", rest), y), 0), add(rest, y), rest)


_COMPOSED: dict[str, Callable[..., Node]] = {
    "arctan2": _arctan2,
    "cbrt": lambda x: multiply(call("sign", x), call("power", call("absolute", x), 1 / 3)),
    "copysign": _signed_like,
    "deg2rad": lambda x: multiply(x, math.pi / 180),
    "exp2": lambda x: call("power", 2, x),
    "expm1": _in_accumulator_dtype(_expm1),
    "floor_divide": lambda x, y: call("rint", divide(subtract(x, _remainder(x, y)), y)),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "gelu": lambda x: multiply(multiply(x, add(call("erf", divide(x, math.sqrt(2))), 1)), 0.5),
    "hypot": _hypot,
    "isfinite": lambda x: call("less", call("absolute", x), math.inf),
    "isinf": lambda x: call("equal", call("absolute", x), math.inf),
    "log10": lambda x: divide(call("log", x), math.log(10)),
    "log1p": _in_accumulator_dtype(_log1p),
    "log2": lambda x: divide(call("log", x), math.log(2)),
    "logaddexp": _logaddexp,
    "not_equal": lambda x, y: call("logical_not", call("equal", x, y)),
    "rad2deg": lambda x: multiply(x, 180 / math.pi),
    "remainder": _remainder,
    "signbit": _is_negative,
    "square": lambda x: multiply(x, x),
    "tanh_gelu": _tanh_gelu,
    "trunc": lambda x: where(call("less", x, 0), call("ceil", x), call("floor", x)),
}


@rule(Elementwise)
def _elementwise(graph: GraphBuilder, op: Elementwise, out: Node, *operands: Node) -> str | Node:
    function, dtype = op.function, operands[-1].dtype
    if function == "cast":
        return graph.cast(operands[0], op.dtype)
    if function.startswith("logical") and function in _DIRECT:
        return graph.add(_DIRECT[function], *(cast(x, BOOL) for x in operands))
    if dtype == BOOL and function == "invert":
        return call("logical_not", *operands)
    if dtype == BOOL:  # ONNX does no arithmetic on it
        wide = [x if function == "where" and not i else cast(x, _INT32) for i, x in enumerate(operands)]
        return cast(where(*wide) if function == "where" else call(function, *wide), BOOL)
    if function == "fmod":
        return graph.add("Mod", *operands, fmod=1)
    if dtype not in FLOATS:
        if function == "isnan":
            return call("not_equal", *operands, *operands)
        if function == "remainder":
            return graph.add("Mod", *operands)
        if function == "floor_divide":
            return graph.add("Div", subtract(operands[0], call("remainder", *operands)), operands[1])
        if function in _SHIFTS:
            return call(_SHIFTS[function], operands[0], call("power", 2, operands[1]))
    if function in _DIRECT:
        return graph.add(_DIRECT[function], *operands)
    if function in _COMPOSED:
        return _COMPOSED[function](*operands)
    raise Inexpressible
