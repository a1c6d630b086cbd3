"""Elementwise operators and matrix products, with PyTorch's type promotion."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from locograd import _functions as lg
from locograd import special
from locograd._base.dtypes import BOOL, COMPLEX64, FLOAT32, HALVES, INEXACT, INT64, DType
from locograd._tensor.tensor import Tensor
from locograd._torch.operators.registry import RULES, rule

_NUMBERS: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT32, complex: COMPLEX64}


def _category(dtype: DType) -> int:
    return 3 if dtype.kind == "c" else 2 if dtype in INEXACT else int(dtype != BOOL)


def _promote(a: DType, b: DType) -> DType:
    low, high = sorted((a, b), key=_category)
    if _category(low) < 2 <= _category(high) or a == b:
        return high
    return np.promote_types(*(FLOAT32 if dtype in HALVES else dtype for dtype in (a, b)))


def common_dtype(*values: Any) -> DType:
    """Tensors with axes decide, then those without, then numbers; but only a higher category changes the choice."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    groups = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [_NUMBERS[type(value)] for value in values if type(value) in _NUMBERS],
    )
    dtypes = [reduce(_promote, group) for group in groups if group]
    return reduce(lambda a, b: _promote(a, b) if _category(b) > _category(a) else a, dtypes)


def promoted(*values: Any, inexact: bool = False) -> list[Any]:
    """The tensors in their common dtype. Numbers and None stay."""
    dtype = common_dtype(*values)
    dtype = FLOAT32 if inexact and dtype not in INEXACT else dtype
    if not any(isinstance(value, Tensor) for value in values):
        return [lg.tensor(value, dtype) for value in values]
    return [value.astype(dtype) if isinstance(value, Tensor) else value for value in values]


def _unary(function: Callable[..., Any], inexact: bool, input: Tensor) -> Any:
    return function(*promoted(input, inexact=inexact))


def _binary(function: Callable[..., Any], inexact: bool, input: Any, other: Any) -> Any:
    return function(*promoted(input, other, inexact=inexact))


_FLOAT_FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt reciprocal erf "
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
)
_FUNCTIONS = "abs square sign floor ceil trunc round isnan isinf isfinite logical_not bitwise_not"
_OF_TWO = "multiply maximum minimum remainder fmod floor_divide logical_and logical_or logical_xor"
_RENAMED = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_RENAMED |= {"mul": "multiply", "max.other": "maximum", "min.other": "minimum"}
_RENAMED |= {name: f"bitwise_{kind}" for kind in ("and", "or", "xor") for name in (f"__{kind}__", f"bitwise_{kind}")}
RULES |= {name: partial(_unary, getattr(lg, name), True) for name in _FLOAT_FUNCTIONS.split()}
RULES |= {name: partial(_unary, getattr(lg, name), False) for name in _FUNCTIONS.split()}
RULES |= {name: partial(_binary, getattr(lg, name), False) for name in _OF_TWO.split()}
RULES |= {name: partial(_binary, getattr(lg, ours), False) for name, ours in _RENAMED.items()}
RULES |= {name: partial(_binary, getattr(lg, name), True) for name in ("atan2", "hypot", "logaddexp")}
RULES |= {
    "neg": partial(_unary, lg.negative, False),
    "rsqrt": partial(_unary, lambda x: 1 / lg.sqrt(x), True),
    "erfc": partial(_unary, special.erfc, True),
    "lgamma": partial(_unary, special.gammaln, True),
}


@rule("add")
def _add(input: Any, other: Any, alpha: Any) -> Any:
    x, y = promoted(input, other)
    return x + (y if alpha == 1 else alpha * y)


@rule("sub")
def _subtract(input: Any, other: Any, alpha: Any) -> Any:
    x, y = promoted(input, other)
    return x - (y if alpha == 1 else alpha * y)


@rule("rsub")
def _subtract_from(input: Any, other: Any, alpha: Any) -> Any:
    return _subtract(other, input, alpha)


@rule("div true_divide")
def _divide(input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    x, y = promoted(input, other, inexact=rounding_mode is None)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // y
    return lg.trunc(x / y) if common_dtype(x, y) in INEXACT else (x - lg.fmod(x, y)) // y


@rule("pow")
def _power(input: Any, exponent: Any) -> Any:
    return lg.power(*promoted(input, exponent))


@rule("clamp clip clamp_min clamp_max")
def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    """At a bound, all of the gradient goes to the input."""
    x, low, high = promoted(input, min, max)
    x = x if low is None else lg.where(x < low, low, x)
    return x if high is None else lg.where(x > high, high, x)


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Tensor, input: Any, other: Any) -> Any:
    return lg.where(condition, *promoted(input, other))


@rule("masked_fill")
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    return lg.where(mask, lg.tensor(value, input.dtype), input)


@rule("nan_to_num")
def _finite(input: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Any:
    return lg.nan_to_num(input, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@rule("addcmul")
def _add_product(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Any:
    return _add(input, RULES["mul"](tensor1, tensor2), value)


@rule("lerp")
def _lerp(input: Tensor, end: Tensor, weight: Any) -> Any:
    return input + weight * (end - input)


@rule("matmul mm bmm mv dot")
def _matmul(input: Tensor, other: Any = None, mat2: Any = None, vec: Any = None, tensor: Any = None) -> Any:
    return lg.matmul(*_in_narrowest(input, next(x for x in (other, mat2, vec, tensor) if x is not None)))


@rule("vdot")
def _conjugate_dot(input: Tensor, other: Tensor) -> Any:
    return _matmul(lg.conj(input), other)


def _in_narrowest(*values: Tensor) -> list[Tensor]:
    """They differ only once the parameters are in half precision, and then a product should be too."""
    dtype = min((x.dtype for x in values), key=lambda dtype: dtype.itemsize)
    return [x.astype(dtype) for x in values]


@rule("addmm")
def _add_matmul(input: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Any:
    product = _matmul(mat1, mat2)
    product = product if alpha == 1 else alpha * product
    return _add(product, input, beta) if beta else product


@rule("baddbmm")
def _add_batched_matmul(input: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Any:
    return _add_matmul(input, batch1, batch2, beta, alpha)


@rule("einsum")
def _einsum(equation: str, tensors: list[Tensor], path: Any) -> Any:
    return lg.einsum(equation, *_in_narrowest(*tensors))


@rule("outer")
def _outer(input: Tensor, vec2: Tensor) -> Any:
    return lg.outer(*promoted(input, vec2))
