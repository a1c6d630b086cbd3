"""Running sums and products. A cut axis stays cut."""

from typing import Any

from locograd._base.dtypes import FLOATS, accumulator
from locograd._functions.dispatch.registry import like_numpy
from locograd._functions.manipulation import node_and_axis
from locograd._functions.reductions import total_dtype
from locograd._ops.math.elementwise import cast
from locograd._ops.reductions.cumulative import scan
from locograd._ops.reductions.scan_rules import ScaledScanRule, ScanRule
from locograd._tensor.tensor import Tensor


def _cumulative(kind: str, a: Any, axis: int | None, dtype: Any) -> Tensor:
    x, axis = node_and_axis(a, axis)
    result = total_dtype(x, dtype)
    run = (ScaledScanRule if kind == "multiply" and result in FLOATS else ScanRule)(kind, axis)
    return Tensor(cast(scan(run, cast(cast(x, result), accumulator(result))), result))


@like_numpy
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor."""
    return _cumulative("add", a, axis, dtype)


@like_numpy
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or of the flattened tensor. Its gradient is right at zeros too."""
    return _cumulative("multiply", a, axis, dtype)
