"""The state of the random numbers: a seed, and the number of the next draw.

A draw's number is made of the optimizer steps taken and the draws since the last of them. So whatever
happens between a trainer's steps cannot shift the draws inside them.
"""

import secrets
from typing import NamedTuple

from locograd._base.chunks import Shape
from locograd._base.modes import ModeScope
from locograd._graph import Node, apply
from locograd._ops.math.elementwise import add, cast, multiply
from locograd._ops.random import UINT64, RandomBits
from locograd._ops.sources import literal

_MIXER = 0x9E3779B97F4A7C15
_BETWEEN_STEPS = 1 << 31  # orders from here on are never those of a trainer's step


class Position(NamedTuple):
    step: int
    order: int


class _Stream:
    def __init__(self) -> None:
        self.restart(secrets.randbits(64))
        self._folded: tuple[Node, ...] = ()

    def restart(self, seed: int) -> None:
        self.seed, self.position = seed, Position(0, 0)

    def seeded(self, seed: int) -> ModeScope:
        """Draw from another seed, and then go on as if nothing had been drawn."""
        return ModeScope((self, "seed", seed % (1 << 64)), (self, "position", Position(0, 0)))

    def bits(self, shape: Shape) -> Node:
        step, order = self.position
        self.position = Position(step, order + 1)
        key = literal([self.seed, step << 32 | order], UINT64)
        for number in self._folded:
            # Each iteration, or block, has a seed of its own. The arithmetic wraps around.
            key = add(
                multiply(key, literal([_MIXER, 1], UINT64)), multiply(cast(number, UINT64), literal([1, 0], UINT64))
            )
        return apply(RandomBits(shape), key)

    def folding_in(self, number: Node) -> ModeScope:
        """Draws in a function that is recorded once and run many times differ with `number`."""
        return ModeScope((self, "_folded", (*self._folded, number)))

    def next_step(self) -> None:
        self.position = Position(self.position.step + 1, 0)

    def in_step(self, first: Position, steps_since: int) -> ModeScope:
        """Draw as a plain loop would, `steps_since` optimizer steps after it stood at `first`."""
        self.position = max(self.position, Position(first.step + steps_since + 1, _BETWEEN_STEPS))  # for afterwards
        return ModeScope((self, "position", Position(first.step + steps_since, 0) if steps_since else first))


STREAM = _Stream()
