"""The graphs of `scan` and `while_loop`. A short scan is unrolled into the plan; the runtime runs the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from locograd._base.dtypes import accumulator
from locograd._base.errors import ArgumentError
from locograd._graph import Node, Spec, in_recorded_order
from locograd._graph.bundle import ScanBuilder, has_custom_rule
from locograd._graph.node import next_serial
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import add, cast
from locograd._ops.movement.shape import reshape
from locograd._ops.movement.slicing import concatenate, slice_axis

LONGEST_UNROLLED = 16


def row_spec(x: Spec) -> Spec:
    return Spec.of(x.shape[1:], x.dtype, x.chunks[1:], x.locales)


@dataclass(frozen=True)
class Loop(ScanBuilder):
    """Builds the unrolled graph of a scan, as the function inside a `Call`.

    It takes the first iteration's number, the carried values, `scanned` arrays, and what the body captured.
    It gives the carried values, and then the body's other results, stacked.
    """

    body: Callable[..., Sequence[Node]]
    length: int
    carried: tuple[Spec, ...]
    scanned: int
    step_bytes: int
    is_block: bool = False  # of a long scan, so it is unrolled whatever its length

    @property
    def is_long_scan(self) -> bool:
        return self.length > LONGEST_UNROLLED and not self.is_block

    @property
    def has_custom_rule(self) -> bool:
        return has_custom_rule(self.body)

    def __call__(self, first: Node, *inputs: Node) -> list[Node]:
        count = len(self.carried)
        carry, xs, captured = list(inputs[:count]), inputs[count : count + self.scanned], inputs[count + self.scanned :]
        # Each step narrows its own copy, so that the steps' gradients add up in the wider dtype.
        wide = [cast(node, accumulator(node.dtype)) if node.tracked else node for node in captured]
        rows = []
        for i in range(self.length):
            slices = [reshape(slice_axis(x, 0, range(i, i + 1)), x.shape[1:]) for x in xs]
            closed_over = [cast(copy, node.dtype) for copy, node in zip(wide, captured, strict=True)]
            results = self.body(add(first, i), *carry, *slices, *closed_over)
            carry = [layout_like(node, spec) for node, spec in zip(results, self.carried, strict=False)]
            rows.append([reshape(node, (1, *node.shape)) for node in results[count:]])
        return [*carry, *(concatenate(column, 0) for column in zip(*rows, strict=True))]


@dataclass(frozen=True)
class While(ScanBuilder):
    """A loop whose body's last result says where it is still active. Elsewhere the body leaves the carry as it is.

    The client runs it until it is active nowhere. Its derivatives are then those of a scan of that length.
    """

    loop: Loop
    is_bounded: bool  # by the length of `loop`, which otherwise means nothing
    may_unroll: bool  # only to a length that the user chose: planning a default one could take very long
    shown_as: ClassVar[str] = "while_loop"

    @property
    def is_long_scan(self) -> bool:
        return True

    @property
    def has_custom_rule(self) -> bool:
        return self.loop.has_custom_rule

    def __call__(self, *inputs: Node) -> list[Node]:
        if not self.may_unroll:
            raise ArgumentError(
                "a while_loop needs max_steps, and a fixed_point maxiter, inside another loop, checkpoint or "
                "map_blocks, or to be exported: there all those steps are planned before any is computed"
            )
        return self.loop(*inputs)


@dataclass(frozen=True)
class Condition:
    """Builds only the last result of a while loop's body: where it is active."""

    body: Callable[..., Sequence[Node]]

    def __call__(self, *inputs: Node) -> Sequence[Node]:
        return self.body(*inputs)[-1:]


@dataclass(frozen=True)
class GivenCondition:
    """Builds the carry of a while loop's body, from the result of its `Condition` and then its inputs."""

    body: Callable[..., Sequence[Node]]

    def __call__(self, active: Node, *inputs: Node) -> list[Node]:
        begun = next_serial()
        *carry, condition = self.body(*inputs)
        new = {condition: layout_like(active, condition.spec)}
        for node in in_recorded_order(carry, lambda node: node.inputs if node.serial > begun else ()):
            if node not in new and node.serial > begun and any(source in new for source in node.inputs):
                new[node] = node.with_inputs([new.get(source, source) for source in node.inputs])
        return [new.get(node, node) for node in carry]
