"""``np.exp(t)`` and the like either stay lazy and differentiable, or raise."""

from typing import Any

import numpy as np

from locograd._errors import UnsupportedTypeError
from locograd._functions.registry import registered
from locograd._tensor import FUNCTIONS

_QUERIES = {np.shape: "shape", np.ndim: "ndim"}


@registered
def numpy_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if any(hasattr(operand, "dims") for operand in inputs):
        return NotImplemented  # xarray unwraps its objects and calls again
    if method != "__call__" or options or ufunc.__name__ not in FUNCTIONS:
        call = ufunc.__name__ + f".{method}" * (method != "__call__")
        raise _unsupported(call + f" with {', '.join(options)}" * bool(options))
    return FUNCTIONS[ufunc.__name__](*inputs)


@registered
def numpy_function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if function in _QUERIES:
        return getattr(arguments[0], _QUERIES[function])
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name not in FUNCTIONS:
        raise _unsupported(name)
    return FUNCTIONS[name](*arguments, **options)


def _unsupported(call: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"locograd has no differentiable np.{call}. To leave autograd and use NumPy's, call compute() first"
    )
