"""`Blocks`, the window of an op whose result and input correspond in uneven blocks, and helpers for one axis."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from locograd._backends.namespace import Array
from locograd._graph import Window

Bounds = tuple[int, int]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Blocks(Window):
    """A window in which the positions ``outer[j]:outer[j + 1]`` need the input's ``inner[j]:inner[j + 1]``.

    Blocks may be empty. An op with such a window fixes the chunks of its result.
    """

    outer: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()

    def touched(self, start: int, stop: int) -> range:
        return range(bisect_right(self.outer, start) - 1, bisect_left(self.outer, stop))

    def reach(self, start: int, stop: int, length: int) -> Bounds:
        blocks = self.touched(start, stop)
        return (self.inner[blocks.start], self.inner[blocks.stop]) if blocks else (0, 0)

    def parts(self, start: int, stop: int) -> Iterator[tuple[int, Bounds, Bounds]]:
        """For each block touched: its number, its range of the input, and which of its results are wanted."""
        for j in self.touched(start, stop):
            low, high = self.outer[j : j + 2]
            if low < high:
                yield j, (self.inner[j], self.inner[j + 1]), (max(start, low) - low, min(stop, high) - low)


def replace_at(items: Sequence[Item], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def span_of(array: Array, axis: int, wanted: Bounds, held: Bounds = (0, 0)) -> Array:
    """The positions `wanted` along `axis` of an array that holds the positions `held`."""
    return array[(*[slice(None)] * axis, slice(wanted[0] - held[0], wanted[1] - held[0]))]
