"""Finds the readers among a logged computation's arguments."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from locograd._runtime.common.scratch import Detached


def readers_in(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, Detached):
            yield from argument.readers
        elif not isinstance(argument, np.ndarray):
            yield argument


def dask_reader_in(reader: Any) -> Any:
    """None unless it reads a Dask array."""
    inner = getattr(reader, "reader", reader)  # it may have been pinned
    return inner if hasattr(inner, "staged_bytes") else None
