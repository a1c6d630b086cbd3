"""Pins stored arrays to one version, for work that reads them in several computations."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region
from locograd._base.dtypes import BOOL
from locograd._base.errors import FormatError
from locograd._graph import Node, Spec, apply, topological
from locograd._ops.math.elementwise import call
from locograd._ops.sources import object_input
from locograd._ops.storage import Read, Rewritable

_PINS: ContextVar[dict[int, tuple[Rewritable, Rewritable]] | None] = ContextVar("pins", default=None)


def share_pins() -> None:
    """From here on, in this context, pin each reader only once. A long scan is a computation for each block."""
    if _PINS.get() is None:
        _PINS.set({})


def pin_payloads(payloads: Sequence[Any]) -> list[Any]:
    return [_pin(payload) if isinstance(payload, Rewritable) else payload for payload in payloads]


def _pin(reader: Rewritable) -> Rewritable:
    if (pins := _PINS.get()) is None:
        return reader.pinned()
    if id(reader) not in pins:
        pins[id(reader)] = reader, reader.pinned()  # the reference keeps its id from being used again
    return pins[id(reader)][1]


def while_unchanged(mask: Node) -> Node:
    """For a mask that is about to be computed and kept: its equal, which is refused once its sources have changed."""
    behind = topological([mask], lambda node: () if node.is_known else node.inputs)
    readers = [node.payload for node in behind if isinstance(node.payload, Rewritable)]
    if not readers:
        return mask
    watch = _Watch(tuple((reader, reader.pinned().version) for reader in readers))
    return call("logical_and", mask, apply(Read(Spec.of((), BOOL)), object_input(watch)))


@dataclass(frozen=True, eq=False)
class _Watch(Rewritable):
    """A reader that gives True, and raises once any of the arrays that it watches has been overwritten."""

    versions: tuple[tuple[Rewritable, Any], ...]
    version = ()
    shape = stored_chunks = ()
    dtype = BOOL

    def pinned(self, *, thorough: bool = False) -> Self:
        self.check()
        return type(self)(())

    def check(self) -> None:
        if any(reader.pinned().version != version for reader, version in self.versions):
            raise FormatError(
                "a stored array has changed since a mask was computed from it, so the mask would select by the old "
                "values from the new; index it again"
            )

    def read(self, region: Region) -> Array:
        return np.array(True)
