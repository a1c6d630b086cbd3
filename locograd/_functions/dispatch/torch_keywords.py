"""PyTorch's keywords, such as `dim`: translated to NumPy's where they mean the same, and refused elsewhere."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from locograd._base.errors import ArgumentError, UnsupportedTypeError

_NUMPY_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}
TORCH_KEYWORDS = frozenset({*_NUMPY_KEYWORDS, "unbiased"})

_EXTREME = "PyTorch's gives values and indices. Write {0}(axis=..., keepdims=...), and arg{0} for the indices"
_SPREAD = "PyTorch's divides by n - 1, and this by n. Write {0}(axis=..., keepdims=..., ddof=1) for PyTorch's"
_OTHER_MEANINGS = {
    "max": _EXTREME,
    "min": _EXTREME,
    "var": _SPREAD,
    "std": _SPREAD,
    "split": "PyTorch's takes the pieces' lengths, and this their number or bounds. Write lg.split(t, ..., axis=...)",
    "sort": "PyTorch's gives values and indices. Write lg.sort(t, axis=...), and lg.argsort for the indices",
}


@cache
def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # written in C
        return {}


def translate_keywords(name: str, options: dict[str, Any], takes: Any) -> dict[str, Any]:
    """`options` in the spelling of the function `name`, whose parameters are `takes`."""
    result = dict(options)
    for key in sorted(TORCH_KEYWORDS.intersection(options).difference(takes)):
        if name in _OTHER_MEANINGS:
            raise UnsupportedTypeError(f"{name} takes no {key}: {_OTHER_MEANINGS[name].format(name)}")
        if (ours := _NUMPY_KEYWORDS.get(key)) in takes:
            if ours in result:
                raise ArgumentError(f"{name}: {key} and {ours} mean the same; give one of them")
            result[str(ours)] = result.pop(key)
    return result
