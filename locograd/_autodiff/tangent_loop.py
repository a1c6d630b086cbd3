"""The Jacobian-vector product of a scan, as another scan: each value in it travels with its tangent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from locograd._autodiff.deferred import apply_bundle
from locograd._autodiff.loop import Loop, row_spec
from locograd._autodiff.reverse import tracked_inputs
from locograd._autodiff.tracing import Placeholder
from locograd._base.dtypes import INEXACT
from locograd._graph import Node, apply, keeping_origin, topological
from locograd._graph.bundle import Bundle
from locograd._ops.layout import alias, layout_like
from locograd._ops.movement.shape import fill_with

# Makes the op that gives the tangents of some results of a function, from its inputs and the tangents of some.
Differential = Callable[[Callable[..., Sequence[Node]], tuple[int, ...], tuple[int, ...]], Bundle]


class TangentLoop(NamedTuple):
    loop: Loop
    inputs: list[Node]
    primal_at: tuple[int, ...]  # where each input of the original scan is among `inputs`
    result_at: dict[int, int]  # for a result of the original scan, the result that is its tangent


@dataclass(frozen=True)
class _TangentStep:
    """Gives the carry of `body`, and then the tangents of its results `followed`."""

    body: Callable[..., Sequence[Node]]
    carried: int
    followed: tuple[int, ...]
    tangents: Bundle
    primal_at: tuple[int, ...]

    @property
    def has_custom_rule(self) -> bool:
        return self.tangents.has_custom_rule

    def __call__(self, *inputs: Node) -> list[Node]:
        primals = [inputs[at] for at in self.primal_at]
        directions = [node for at, node in enumerate(inputs) if at not in self.primal_at]
        values = self.body(*primals)
        slopes = apply_bundle(self.tangents, [*primals, *directions], [values[i].spec for i in self.followed])
        return [*values[: self.carried], *slopes]


def tangent_loop(
    loop: Loop,
    inputs: Sequence[Node],
    directions: Mapping[int, Node],
    results: Sequence[int],
    differential: Differential,
) -> TangentLoop:
    """The scan that gives the tangents of `results` of `loop`, as some of its `inputs` move in `directions`."""
    count, rows = len(loop.carried), range(1 + len(loop.carried), 1 + len(loop.carried) + loop.scanned)
    followed = _with_their_carry(loop, inputs, rows, results)
    carry = {i + 1: directions.get(i + 1) or fill_with(0, loop.carried[i]) for i in followed if i < count}
    tangents = carry | {i: directions[i] for i in sorted(directions) if i > count}
    # The carry, xs and what was captured are each followed by their tangents.
    parts = range(rows.start), rows, range(rows.stop, len(inputs))
    order = [(i, moves) for part in parts for moves in (False, True) for i in part if i in tangents or not moves]
    primal_at = tuple(order.index((i, False)) for i in range(len(inputs)))
    step = _TangentStep(loop.body, count, followed, differential(loop.body, tuple(tangents), followed), primal_at)
    carried = (*loop.carried, *(loop.carried[i - 1] for i in carry))
    return TangentLoop(
        Loop(step, loop.length, carried, sum(i in rows for i, _ in order), 3 * loop.step_bytes),
        [layout_like(tangents[i], inputs[i].spec) if moves else inputs[i] for i, moves in order],
        primal_at,
        {position: at for at, position in enumerate(followed, count)},
    )


def _with_their_carry(loop: Loop, inputs: Sequence[Node], rows: range, results: Sequence[int]) -> tuple[int, ...]:
    """`results`, and the parts of the carry that they depend on. A singular point in the others must not spread."""
    specs = [row_spec(node.spec) if i in rows else node.spec for i, node in enumerate(inputs)]
    with keeping_origin(track=True):
        arguments = [alias(apply(Placeholder(spec)), tracked=spec.dtype in INEXACT) for spec in specs]
        values = loop.body(*arguments)
    found, new = set[int](), set(results)
    while new:
        found |= new
        behind = set(topological([values[i] for i in new if values[i].tracked], tracked_inputs))
        new = {i for i in range(len(loop.carried)) if arguments[i + 1] in behind} - found
    return tuple(sorted(found))
