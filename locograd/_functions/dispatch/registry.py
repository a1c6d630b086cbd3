"""The decorators that make a function public, so that writing `lg.<name>` takes no other step."""

from collections.abc import Callable
from inspect import unwrap
from types import ModuleType
from typing import Any

import numpy as np

from locograd._functions.dispatch.labels import Function, Rule, by_label, positional

PUBLIC_NAMES: list[str] = []
# For each of NumPy's functions and ufuncs, ours, which `methods/numpy_hooks.py` calls in its place.
NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
# The same for SciPy's ufuncs, by name. `locograd.special` fills it.
SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}


def export(function: Function, name: str | None = None) -> Function:
    """Adds `function`, as it is, to its module's `__all__` and to the package's."""
    PUBLIC_NAMES.append(name := name or function.__name__)
    unwrap(function).__globals__.setdefault("__all__", []).append(name)
    return function


def array_function(rule: Rule) -> Callable[[Function], Function]:
    """Exports a function of arrays. If NumPy has one of the same name, it must mean the same, and is sent here.

    The public function also takes PyTorch's `dim` and `keepdim`, and xarray's objects, which it aligns by `rule`
    (see `labels.py`). Tensors' methods and NumPy's hooks need neither, and call the function inside.
    """
    return lambda function: export_as(function.__name__, by_label(rule, one_line=False)(function))


def like_numpys(module: ModuleType) -> Callable[[Function], Function]:
    """For a function of `lg.fft` or `lg.linalg`, to which its namesake in NumPy's `module` is then sent."""

    def register(function: Function) -> Function:
        NUMPY_FUNCTIONS[getattr(module, function.__name__)] = function
        return by_label(positional)(function)

    return register


def export_as(name: str, function: Function) -> Function:
    """Gives an `array_function` a further public name, as `abs` is for `absolute`."""
    if name in vars(np):
        NUMPY_FUNCTIONS[vars(np)[name]] = unwrap(function)
    return export(function, name)
