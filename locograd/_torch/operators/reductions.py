"""Operators that reduce or accumulate along axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from locograd import _functions as lg
from locograd import linalg
from locograd._base.dtypes import INEXACT, INT64, DType
from locograd._tensor.tensor import Tensor
from locograd._torch.operators.arithmetic import promoted
from locograd._torch.operators.registry import RULES, rule
from locograd.nn.utils._norms import with_norms


def _axes(dim: Any) -> Any:
    """An empty list means all axes."""
    return tuple(dim) or None if isinstance(dim, list) else dim


def _as_summed(input: Tensor, dtype: DType | None) -> Any:
    return input.astype(dtype if dtype is not None else input.dtype if input.dtype in INEXACT else INT64)


def _reduce(function: Callable[..., Any], input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return function(input, axis=_axes(dim), keepdims=keepdim)


def _total(function: Callable[..., Any], input: Tensor, dtype: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _reduce(function, _as_summed(input, dtype), dim, keepdim)


def _spread(
    function: Callable[..., Any],
    input: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> Any:
    return _reduce(partial(function, ddof=int(unbiased) if correction is None else correction), input, dim, keepdim)


def _extreme(position_of: Callable[..., Any], input: Tensor, dim: int, keepdim: bool) -> Any:
    """Of equal elements, only the first gets a gradient."""
    positions = position_of(input, axis=dim, keepdims=True)
    results = [lg.take_along_axis(input, positions, dim), positions]
    return results if keepdim else [lg.squeeze(x, dim) for x in results]


_PLAIN = "amax amin argmax argmin any all logsumexp"
RULES |= {name: partial(_reduce, getattr(lg, name)) for name in _PLAIN.split()}
RULES |= {name: partial(_total, getattr(lg, name)) for name in ("sum", "mean", "prod")}
RULES |= {name: partial(_spread, getattr(lg, name)) for name in ("var", "std")}
RULES |= {f"{name}.default": partial(_reduce, getattr(lg, name)) for name in ("max", "min")}
RULES |= {f"{name}.dim": partial(_extreme, getattr(lg, f"arg{name}")) for name in ("max", "min")}


@rule("linalg_vector_norm")
def _norm(input: Tensor, ord: float, dim: Any, keepdim: bool, dtype: DType | None) -> Any:
    return _reduce(partial(linalg.vector_norm, ord=ord), _as_summed(input, dtype), dim, keepdim)


@rule("linalg_norm")
def _vector_or_matrix_norm(input: Tensor, ord: Any, dim: Any, keepdim: bool, dtype: DType | None) -> Any:
    return _reduce(partial(linalg.norm, ord=ord), _as_summed(input, dtype), dim, keepdim)


RULES["_weight_norm"] = with_norms


@rule("cumsum.default")
def _cumulative_sum(input: Tensor, dim: int, dtype: DType | None) -> Any:
    return lg.cumsum(_as_summed(input, dtype), dim)


@rule("cumprod.default")
def _cumulative_product(input: Tensor, dim: int, dtype: DType | None) -> Any:
    return lg.cumprod(_as_summed(input, dtype), dim)


@rule("diff")
def _difference(input: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Any:
    return lg.diff(lg.concatenate(promoted(*(x for x in (prepend, input, append) if x is not None)), dim), n, dim)
