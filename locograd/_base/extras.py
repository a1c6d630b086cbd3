"""Imports an optional dependency, or says how to install it."""

from importlib import import_module
from typing import Any

from locograd._base.errors import MissingExtraError


def require(module: str, extra: str, needed_by: str) -> Any:
    """The module, or an error that gives the command to install the extra that holds it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{needed_by} needs {module}; in locograd\'s folder, run: pip install ".[{extra}]"'
        ) from error
