"""Registers a function under its name, for tensors' methods and NumPy's dispatch to find."""

from collections.abc import Callable
from typing import Any, TypeVar

from locograd._tensor import FUNCTIONS

Function = TypeVar("Function", bound=Callable[..., Any])


def registered(function: Function) -> Function:
    FUNCTIONS[function.__name__] = function
    return function
