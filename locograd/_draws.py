"""The state of the random numbers: a seed, and the number of the next draw.

A draw's number is made of the optimizer steps taken and the draws since the last of them. So whatever
happens between a trainer's steps cannot shift the draws inside them.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from locograd._chunks import Shape
from locograd._graph import Node, apply
from locograd._ops.random import UINT64, RandomBits
from locograd._ops.sources import small

_BETWEEN_STEPS = 1 << 31  # orders from here on are never those of a trainer's step


class Position(NamedTuple):
    step: int
    order: int


class _Stream:
    def __init__(self) -> None:
        self.restart(secrets.randbits(64))

    def restart(self, seed: int) -> None:
        self.seed, self.position = seed, Position(0, 0)

    def bits(self, shape: Shape) -> Node:
        step, order = self.position
        self.position = Position(step, order + 1)
        return apply(RandomBits(shape), small([self.seed, step << 32 | order], UINT64))

    def next_step(self) -> None:
        self.position = Position(self.position.step + 1, 0)

    @contextmanager
    def in_step(self, first: Position, steps_since: int) -> Iterator[None]:
        """Draw as a plain loop would, `steps_since` optimizer steps after it stood at `first`."""
        outside = self.position
        self.position = Position(first.step + steps_since, 0) if steps_since else first
        try:
            yield
        finally:
            self.position = max(outside, Position(first.step + steps_since + 1, _BETWEEN_STEPS))


STREAM = _Stream()
