"""The global random state, `STREAM`: a seed, and a counter that gives each draw its own Philox key.

Draws are numbered in the order they are recorded, and an optimizer's step does not change that. A training run
also numbers them by its step, so whatever happens between its steps cannot shift the draws inside them.
"""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from locograd._autodiff.jitted import Tracer, jit_trace, refuse_in_jit
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.modes import ModeScope
from locograd._graph import Node, apply
from locograd._ops.math.elementwise import add, cast, multiply
from locograd._ops.random import UINT64, RandomBits
from locograd._ops.sources import literal

_MIXER = 0x9E3779B97F4A7C15
_BETWEEN_STEPS = 1 << 31  # orders from here on are never those of a trainer's step


class Position(NamedTuple):
    """The number of the next draw: a training run's step, and the draws since. Checkpoints store it."""

    step: int
    order: int


class _RandomStream:
    """Hands out the keys of random draws, as `jax.random.split` would on one hidden key."""

    def __init__(self) -> None:
        self.restart(secrets.randbits(64))
        self._is_traced = False
        self._folded: tuple[Node, ...] = ()

    def restart(self, seed: int) -> None:
        refuse_in_jit("seed the random numbers; do that before the call")
        self.seed, self.position = seed, Position(0, 0)
        self.optimizer_steps = 0  # those of plain loops, since seeding; no draw depends on it

    @property
    def steps_taken(self) -> int:
        """The training steps since seeding, in runs and in plain loops. A loader's default seed depends on it."""
        return self.position.step + self.optimizer_steps

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "position": list(self.position), "optimizer_steps": self.optimizer_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed, self.position = state["seed"], Position(*state["position"])
        self.optimizer_steps = state.get("optimizer_steps", 0)  # version 0.1 counted them in the position

    def seeded(self, seed: int) -> ModeScope:
        """Draw from another seed, and then go on as if nothing had been drawn."""
        restarted = ((self, "seed", seed % (1 << 64)), (self, "position", Position(0, 0)), (self, "optimizer_steps", 0))
        return ModeScope(*restarted, (self, "_is_traced", False))

    def tracing(self) -> ModeScope:
        """For `jit`: within the block, keys are tracers, numbered from 0. Each call of the recording draws its own."""
        return ModeScope((self, "position", Position(0, 0)), (self, "_folded", ()), (self, "_is_traced", True))

    def bits(self, shape: Shape) -> Node:
        """Record one draw: random uint64 values, each a function of the key and of its own index."""
        return apply(RandomBits(shape), self.next_key())

    def next_key_values(self, count: int) -> Array:
        """The values of the next keys, a row for each."""
        step, order = self.position
        self.position = Position(step, order + count)
        return np.array([(self.seed, (step << 32) + order + i) for i in range(count)], UINT64)

    def next_key(self) -> Node:
        order, key = self.position.order, literal(self.next_key_values(1)[0], UINT64)
        if self._is_traced and (trace := jit_trace.get()):
            key = trace.keys.setdefault(order, apply(Tracer(key.spec)))
        for number in self._folded:
            # Each iteration, or block, has a seed of its own. The arithmetic wraps around.
            key = add(
                multiply(key, literal([_MIXER, 1], UINT64)), multiply(cast(number, UINT64), literal([1, 0], UINT64))
            )
        return key

    def folding_in(self, number: Node) -> ModeScope:
        """Draws in a function that is recorded once and run many times differ with `number`."""
        return ModeScope((self, "_folded", (*self._folded, number)))

    def next_step(self) -> None:
        """Go on to the draws of a training run's next step."""
        self.position = Position(self.position.step + 1, 0)

    def begin_run(self) -> Position:
        """Reserve the next draws for a run's first step, lest a callback before it draw the same. Gives the first."""
        first, self.position = self.position, Position(self.position.step + 1, _BETWEEN_STEPS)
        return first

    def in_step(self, first: Position, steps_since: int) -> ModeScope:
        """Within the block, draw the numbers of step `steps_since` of a run that began at `first`."""
        self.position = max(self.position, Position(first.step + steps_since + 1, _BETWEEN_STEPS))  # for afterwards
        position = Position(first.step + steps_since, 0) if steps_since else first
        return ModeScope((self, "position", position), (self, "optimizer_steps", self.optimizer_steps))


STREAM = _RandomStream()
