"""Running sums and products. A cut axis stays cut."""

from typing import Any

from locograd._dtypes import FLOATS, accumulator
from locograd._functions.manipulation import along
from locograd._functions.reductions import total_dtype
from locograd._functions.registry import like_numpy
from locograd._ops.cumulative import scan
from locograd._ops.elementwise import cast
from locograd._ops.runs import Run, ScaledRun
from locograd._tensor import Tensor


def _running(kind: str, a: Any, axis: int | None, dtype: Any) -> Tensor:
    x, axis = along(a, axis)
    result = total_dtype(x, dtype)
    run = (ScaledRun if kind == "multiply" and result in FLOATS else Run)(kind, axis)
    return Tensor(cast(scan(run, cast(cast(x, result), accumulator(result))), result))


@like_numpy
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor."""
    return _running("add", a, axis, dtype)


@like_numpy
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or of the flattened tensor. Its gradient is right at zeros too."""
    return _running("multiply", a, axis, dtype)
