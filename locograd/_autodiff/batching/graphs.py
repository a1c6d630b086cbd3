"""Turns the graph of one example into that of a batch. A loop stays one loop, whose body is batched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

from locograd._autodiff.batching.rules import Batch, Use, batch_op
from locograd._autodiff.call import Pullback, Pushforward
from locograd._autodiff.custom import CustomGradient
from locograd._autodiff.deferred import bundle_node, is_gradient
from locograd._autodiff.implicit import FixedPoint
from locograd._autodiff.loop import Loop, While
from locograd._autodiff.tracing import Placeholder
from locograd._base.errors import GradientError, UnsupportedTypeError
from locograd._graph import Node, Spec, apply, in_recorded_order, recording
from locograd._graph.bundle import Bundle, Member, has_custom_rule
from locograd._ops.layout import detach, layout_like
from locograd._ops.linalg.implied import Implied
from locograd._ops.movement.rechunking import chunk_bytes, refined_sizes
from locograd._ops.movement.shape import move_axes

Builder: TypeAlias = Callable[..., Sequence[Node]]
AxisOf: TypeAlias = Callable[[int], int]  # where the batch's axis is in each result

_LARGEST_CHUNK = 32 << 20  # bytes, beyond which the batch is cut finer


def example_of(x: Node) -> Node:
    """A placeholder for one position along the first axis of `x`."""
    node = apply(Placeholder(Spec.of(x.shape[1:], x.dtype, x.spec.chunks[1:], x.spec.locales)))
    node.tracked = x.tracked
    return node


def varying_nodes(outputs: Sequence[Node], examples: Sequence[Node]) -> list[Node]:
    """The nodes behind `outputs` that depend on the placeholders `examples`, in order."""
    begun, varying = min((node.serial for node in examples), default=0), dict.fromkeys(examples)
    for node in in_recorded_order(outputs if examples else (), lambda node: node.inputs if node.serial > begun else ()):
        if any(source in varying for source in node.inputs):
            varying[node] = None
    return list(varying)


def fitting_batch(chunks: tuple[int, ...], varying: Sequence[Node]) -> Batch:
    """`chunks`, cut further if a chunk of some value would otherwise be large."""
    longest = max(1, _LARGEST_CHUNK // max([1, *(chunk_bytes(node.spec) for node in varying)]))
    return Batch(chunks if max(chunks) <= longest else refined_sizes([n for n in chunks if n], longest))


def batch_nodes(varying: Sequence[Node], given: Mapping[Node, Node], batch: Batch) -> dict[Node, Node]:
    """Each of `varying` for the whole batch. `given` has the placeholders' values."""
    new: dict[Node, Node] = {}
    axes: dict[Node, AxisOf] = {}
    for node in varying:
        op = node.op
        use = Use(node, [new.get(x, x) for x in node.inputs], [x in new for x in node.inputs], batch)
        with recording(track=node.tracked, origin=node.origin):
            if isinstance(op, Bundle):
                new[node], axes[node] = _batch_bundle(op, use)
                continue
            if node in given:
                result = given[node]
            elif isinstance(op, Member):
                axis = axes[node.inputs[0]](op.position)
                result = move_axes(apply(Member(op.position, batch.spec(op.spec, axis)), *use.inputs), [axis], [0])
            else:
                result = batch_op(op, use) or _batch_decomposition(use)
            new[node] = layout_like(result if node.tracked else detach(result), batch.spec(node.spec))
    return new


def _batch_decomposition(use: Use) -> Node:
    op = use.node.op
    if not hasattr(op, "decomposed"):
        raise UnsupportedTypeError(
            f"vmap, jacfwd and jacrev cannot batch {op.name} in these of its inputs: "
            f"{[i for i, batched in enumerate(use.batched) if batched]}. No axis of its result follows them all; "
            "write it with other functions, or loop with lg.scan"
        )
    return Batched(lambda *inputs: [op.decomposed(*inputs)], tuple(use.batched), use.batch)(*use.inputs)[0]


@dataclass(frozen=True)
class Batched:
    """`build` for a batch, which is the first axis of the inputs that are `batched`, and of all results."""

    build: Builder
    batched: tuple[bool, ...]
    batch: Batch
    shown_as: ClassVar[str] = "vmap"

    @property
    def has_custom_rule(self) -> bool:
        return has_custom_rule(self.build)

    def __call__(self, *inputs: Node) -> list[Node]:
        examples = [example_of(x) if batched else x for x, batched in zip(inputs, self.batched, strict=True)]
        given = {example: x for example, x in zip(examples, inputs, strict=True) if example is not x}
        outputs = self.build(*examples)
        new = batch_nodes(varying_nodes(outputs, list(given)), given, self.batch)
        return [new.get(node) or self.batch.repeat(node) for node in outputs]


def _batch_bundle(op: Bundle, use: Use) -> tuple[Node, AxisOf]:
    if is_gradient(op):
        raise GradientError("backward() cannot be batched; inside vmap, take gradients with lg.grad")
    batch = use.batch
    axis_of: AxisOf = _first
    axes: Sequence[int | None]
    if isinstance(op, CustomGradient):
        rest = use.batched[op.results + op.arguments :]
        axes = [0] * (op.results + op.arguments) + _leading(rest)
        op = replace(op, rule=Batched(op.rule, (*[True] * op.results, *rest), batch))
    elif isinstance(op, Implied):
        axes = [0] * len(use.inputs)
    elif isinstance(op, FixedPoint):
        batched = (*[True] * op.results, *use.batched[op.results :])
        axes = _leading(batched)
        solver = replace(op.solver, step=Batched(op.solver.step, batched, batch), batch_axes=op.solver.batch_axes + 1)
        op = replace(op, solver=solver)
    else:
        build, axes, axis_of = _batch_builder(op.build, list(use.batched), batch)
        op = replace(op, build=build)
    inputs = [use.inputs[i] if axis is None else move_axes(use.full(i), [0], [axis]) for i, axis in enumerate(axes)]
    return bundle_node(op, inputs), axis_of


def _first(position: int) -> int:
    return 0


def _leading(batched: Sequence[bool]) -> list[int | None]:
    return [0 if each else None for each in batched]


def _batch_builder(build: Builder, batched: list[bool], batch: Batch) -> tuple[Builder, list[int | None], AxisOf]:
    """The builder for a batch, and where that axis is in its inputs and results. The runtime still sees its loops."""
    if isinstance(build, Pullback):
        # Each example has a gradient of its own, even in an input that they share.
        own = [each or i in build.wanted for i, each in enumerate(batched[: len(batched) - len(build.seeded)])]
        inner, axes, axis_of = _batch_builder(build.build, own, batch)
        wanted = [axes[i] or 0 for i in build.wanted]
        return replace(build, build=inner), [*axes, *map(axis_of, build.seeded)], wanted.__getitem__
    if isinstance(build, Pushforward):
        own = [each or i in build.moved for i, each in enumerate(batched[: len(batched) - len(build.moved)])]
        inner = Batched(build.build, tuple(own), batch)
        return replace(build, build=inner), [*_leading(own), *[0] * len(build.moved)], _first
    if isinstance(build, While):
        loop, axes, axis_of = _batch_loop(build.loop, batched, batch)
        return replace(build, loop=loop), axes, axis_of
    if isinstance(build, Loop):
        return _batch_loop(build, batched, batch)
    return Batched(build, tuple(batched), batch), _leading(batched), _first


def _batch_loop(loop: Loop, batched: list[bool], batch: Batch) -> tuple[Loop, list[int | None], AxisOf]:
    count = len(loop.carried)
    batched = [False, *[True] * count, *batched[1 + count :]]
    axes = [int(count < i <= count + loop.scanned) if each else None for i, each in enumerate(batched)]
    body, carried = Batched(loop.body, tuple(batched), batch), tuple(map(batch.spec, loop.carried))
    new = replace(loop, body=body, carried=carried, step_bytes=loop.step_bytes * batch.size)
    return new, axes, lambda position: int(position >= count)
