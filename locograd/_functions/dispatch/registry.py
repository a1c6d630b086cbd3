"""Registers a function under its name, for tensors' methods and NumPy's dispatch to find.

They call the function itself. Its public name also takes labelled arrays, and PyTorch's names for its arguments.
"""

import inspect
from collections.abc import Callable
from typing import Any

from locograd._functions.dispatch import labels
from locograd._functions.dispatch.labels import Function
from locograd._tensor.methods import FUNCTIONS

# What ``np.<name>`` may reach. A function of the same name but another meaning, such as `save`, stays out.
LIKE_NUMPY: dict[str, Callable[..., Any]] = {}

_RULES: dict[str, labels.Rule] = {
    **dict.fromkeys(("astype", "copy", "roll", "tril", "triu", "allclose", "array_equal"), labels.same_shape),
    **dict.fromkeys(("cumsum", "cumprod", "nancumsum", "nancumprod"), labels.same_shape),
    **dict.fromkeys(("broadcast_arrays", "linspace"), labels.paired),
    **dict.fromkeys(("concatenate", "stack", "hstack", "vstack"), labels.concatenation),
}


def registered(function: Function) -> Function:
    """For tensors' methods alone."""
    FUNCTIONS[function.__name__] = function
    return _public(function) if "axis" in inspect.signature(function).parameters else function


def like_numpy(function: Function) -> Function:
    """For tensors' methods, and in place of NumPy's function of the same name."""
    FUNCTIONS[function.__name__] = LIKE_NUMPY[function.__name__] = function
    return _public(function)


def _public(function: Function) -> Function:
    name, takes = function.__name__, inspect.signature(function).parameters
    if function.__module__.endswith(".elementwise"):
        rule: labels.Rule = labels.broadcasting
    else:
        rule = _RULES.get(name, labels.reduction if "keepdims" in takes else labels.positional)
    return labels.by_label(rule, one_line=False)(function)
