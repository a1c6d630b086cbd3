"""Registers a function under its name, for tensors' methods and NumPy's dispatch to find."""

from collections.abc import Callable
from typing import Any, TypeVar

from locograd._methods import FUNCTIONS

Function = TypeVar("Function", bound=Callable[..., Any])

# What ``np.<name>`` may reach. A function of the same name but another meaning, such as `save`, stays out.
LIKE_NUMPY: dict[str, Callable[..., Any]] = {}


def registered(function: Function) -> Function:
    """For tensors' methods alone."""
    FUNCTIONS[function.__name__] = function
    return function


def like_numpy(function: Function) -> Function:
    """For tensors' methods, and in place of NumPy's function of the same name."""
    LIKE_NUMPY[function.__name__] = function
    return registered(function)
