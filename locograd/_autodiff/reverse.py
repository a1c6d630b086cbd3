"""The backward pass: it walks a graph in reverse and calls each op's `backward`, which records more graph.

Nothing here knows of workers. A weight's gradient is a sum over the batch, and if the batch is chunked, `_plan`
turns that sum into transfers between workers, as it would any other.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

from locograd._autodiff.hooks import HOOKED, NodeHook, any_hooks, call_hooks, has_hooks, refuse_hooks
from locograd._base.dtypes import COMPLEXES, HALVES, SINGLES, double_of
from locograd._base.errors import GradientError
from locograd._graph import Node, apply, grad_mode, in_recorded_order, keeping_origin, recording, topological
from locograd._graph.bundle import Member, has_custom_rule
from locograd._graph.node import of_gradient
from locograd._ops.layout import Same, alias, layout_like
from locograd._ops.math.elementwise import add, call, cast, conj, mul_or_zero, where
from locograd._ops.math.half_precision import add_wide
from locograd._ops.math.singular import singular_points, undefined_at, with_derivatives_of
from locograd._ops.movement.shape import fill_with
from locograd._ops.reductions.reduce import NARROW_TERMS, sum_to

_MOST_PASSES = 8  # through one elementwise op
_HOOKED_AND_SINGULAR = (
    "a gradient that a hook replaced, and that passed through a root or abs, cannot be differentiated again; "
    "use lg.custom_vjp in place of the hook"
)


@dataclass(frozen=True)
class _NoDerivative(Same):
    """An identity whose gradient raises `complaint`."""

    complaint: str

    def backward(self, grad: Node, out: Node, x: Node) -> NoReturn:
        raise GradientError(self.complaint)


def refusing_gradient(x: Node, complaint: str) -> Node:
    return apply(_NoDerivative(complaint), x)


def tracked_inputs(node: Node) -> list[Node]:
    """The inputs of `node` that a gradient flows to."""
    return [source for source in node.inputs if source.tracked]


def gradients(output: Node, seed: Node, wrt: Sequence[Node]) -> list[Node]:
    """The gradient of ``sum(output * seed)`` in each of `wrt`, with that node's spec.

    A complex seed or gradient is as users see it, and as in PyTorch: the slope along the real axis, plus 1j times that
    along the imaginary one. That is the conjugate of the cotangents that pass between the ops' rules.
    The nodes' hooks are called on the way.
    """
    seed = conj(seed)
    found = _with_late_factors(output, seed, wrt) or _differentiable_gradients({output: seed}, wrt, call_hooks)
    return [conj(gradient) for gradient in _with_zeros_for_missing(found, wrt)]


def pull_back(seeds: Sequence[tuple[Node, Node]], wrt: Sequence[Node]) -> list[Node]:
    """The vector-Jacobian product: like `gradients`, for several outputs, but from cotangents to cotangents."""
    summed: dict[Node, Node] = {}
    for output, seed in seeds:
        summed[output] = add_wide(summed[output], seed) if output in summed else seed
    return _with_zeros_for_missing(_differentiable_gradients(summed, wrt), wrt)


def _with_zeros_for_missing(found: Mapping[Node, Node], wrt: Sequence[Node]) -> list[Node]:
    return [layout_like(found[node], node.spec) if node in found else fill_with(0, node.spec) for node in wrt]


def _differentiable_gradients(
    seeds: Mapping[Node, Node], wrt: Collection[Node], on_hooks: NodeHook = refuse_hooks
) -> dict[Node, Node]:
    """Gradients whose own derivatives, if they are tracked, are right or NaN at singular points."""
    replaced = []

    def noting_changes(node: Node, grads: dict[Node, Node]) -> None:
        before = grads[node]
        on_hooks(node, grads)
        replaced.append(grads[node] is not before)

    grads = _backpropagate(seeds, wrt, on_hooks=noting_changes)
    singular = {}
    for node, grad in grads.items() if grad_mode.get() else ():
        if any(source in grads for source in node.inputs) and (points := singular_points(node, grad)):
            singular[node] = points
    if not singular:
        return grads
    if any(replaced):  # the passes below would have to call the hooks again
        return {node: refusing_gradient(grads[node], _HOOKED_AND_SINGULAR) for node in wrt if node in grads}
    # A gradient of NaN gets everywhere but to what the result does not depend on, such as what `where` left out.
    with keeping_origin(track=False):
        probes = {
            node: where(call("logical_or", seed, seed.tracked), fill_with(math.nan, seed.spec), 0)
            for node, seed in seeds.items()
        }
        reached = _backpropagate(probes, singular)
        undefined = {
            node: call("logical_and", points, call("isnan", reached[node])) for node, points in singular.items()
        }
    strict = _backpropagate(seeds, wrt, undefined=undefined)
    return {node: with_derivatives_of(strict[node], grads[node], node) for node in wrt if node in grads}


def _backpropagate(
    seeds: Mapping[Node, Node],
    wrt: Collection[Node],
    stop: Collection[Node] = (),
    undefined: Mapping[Node, Node] | None = None,
    on_hooks: NodeHook | None = None,
) -> dict[Node, Node]:
    """The gradients of the nodes between the seeded ones and `wrt`, by paths not through `stop`.

    The rules of the nodes in `undefined` give NaN at those points. `on_hooks` is called for the nodes that have any.
    """
    order = in_recorded_order(seeds, lambda node: () if node in stop else tracked_inputs(node))
    relevant = set(wrt)
    for node in order:
        if node not in stop and any(source in relevant for source in node.inputs):
            relevant.add(node)

    grads: dict[Node, Any] = dict(seeds)
    uses: Counter[Node] = Counter()
    hooked = set(filter(has_hooks, order)) & relevant if on_hooks and HOOKED else ()
    for node in reversed(order):
        if on_hooks and node in hooked and node in grads:
            on_hooks(node, grads)
        wanted = [source.tracked and source in relevant for source in node.inputs]
        if node not in grads or node in stop or not any(wanted):
            continue
        if isinstance(node.op, Member):
            seeded = grads.setdefault(node.inputs[0], {})  # a rule may have made a second node for one result
            seeded[node.op] = add_wide(seeded[node.op], grads[node]) if node.op in seeded else grads[node]
            continue
        if not hasattr(node.op, "backward") and not hasattr(node.op, "decomposed"):
            raise GradientError(f"{node.op.name} has no gradient; detach its inputs")
        with recording(track=grad_mode.get(), origin=of_gradient(node.origin)):
            rule = getattr(node.op, "backward", _through_decomposition)
            parts = rule(grads[node], node, *node.inputs)
            if undefined and node in undefined:
                parts = undefined_at(undefined[node], grads[node], parts, node.inputs)
            for source, part, needed in zip(node.inputs, parts, wanted, strict=True):
                if needed and part is not None:
                    part = _unbroadcast(part, source)
                    uses[source] += 1
                    grads[source] = _accumulate(grads[source], part, uses[source]) if source in grads else part
    return grads


def _accumulate(total: Node, part: Node, count: int) -> Node:
    """The sum of `count` parts. Many are added in a wider dtype, and only the last rounding is ever computed."""
    if total.dtype not in SINGLES or count <= NARROW_TERMS:
        return add_wide(total, part)
    wide = total.inputs[0] if count > NARROW_TERMS + 1 else cast(total, double_of(total.dtype))
    return cast(add(wide, part), total.dtype)


def _through_decomposition(grad: Node, out: Node, *inputs: Node) -> list[Node | None]:
    """The gradients of a fused op that has no rule of its own."""
    with keeping_origin(track=True):
        apart = [alias(node, tracked=node.tracked) for node in inputs]
        result = out.op.decomposed(*apart)
    found = _backpropagate({result: grad}, apart, stop=set(apart))
    return [found.get(node) for node in apart]


def _unbroadcast(grad: Node, node: Node) -> Node:
    """`grad` with broadcasting and promotion undone, and where the node is if that matters."""
    grad = cast(sum_to(grad, node.shape), node.dtype)
    return layout_like(grad, node.spec) if node.spec.is_chunked or node.spec.locales else grad


def _with_late_factors(loss: Node, seed: Node, wrt: Sequence[Node]) -> dict[Node, Node] | None:
    """Gradients in which factors that need a pass over the data are applied last, or None.

    In ``sum(errors) / count``, the backward pass would wait for the count, and so need the data a
    second time. By linearity it can start from 1, beside the forward pass, and be scaled afterwards.
    The order matters if the factor is not finite, so the choice must not depend on the chunks.
    """
    # The scaling has no right derivative where the factor is zero, and an unscaled sum overflows a half type.
    if loss.spec.size != 1 or grad_mode.get():
        return None
    behind = topological([loss], tracked_inputs)
    if any_hooks(behind) or any(node.dtype in HALVES or has_custom_rule(node.op) for node in behind):
        return None

    def ends_a_pass(node: Node) -> bool:
        return any(source.spec.size != 1 for source in tracked_inputs(node))

    head = topological([loss], lambda node: () if ends_a_pass(node) else tracked_inputs(node))
    sums = [node for node in head if ends_a_pass(node)]
    # A complex factor does not commute with the conjugates and real parts on the way.
    if set(sums) & set(wrt) or _has_pole(head, sums) or any(node.dtype in COMPLEXES for node in sums):
        return None
    factors = _backpropagate({loss: seed}, [*sums, *wrt], stop=set(sums))
    from_data: set[Node] = set()
    for node in topological(factors[node] for node in sums if node in factors):
        if node.spec.size > 1 or any(source in from_data for source in node.inputs):
            from_data.add(node)
    late = [node for node in sums if factors.get(node) in from_data]
    early = {node: factors[node] for node in sums if node in factors and factors[node] not in from_data}
    if not late or _share_work([*([node] for node in late), list(early)]):
        return None

    terms = [factors, _backpropagate(early, wrt)]
    for total in late:
        unscaled, factor = _backpropagate({total: fill_with(1, total.spec)}, wrt), sum_to(factors[total], ())
        terms.append({node: mul_or_zero(unscaled[node], cast(factor, node.dtype)) for node in wrt if node in unscaled})
    return {node: reduce(add, parts) for node in wrt if (parts := [term[node] for term in terms if node in term])}


def _has_pole(head: Sequence[Node], sums: Sequence[Node]) -> bool:
    """Whether the scalar ops of `head` take a logarithm or a power of one of `sums`, or divide by it.

    Their slopes are infinite at a sum that has underflowed, where a late factor would meet a gradient of zero.
    """
    from_sums = set(sums)
    for node in head:
        if any(source in from_sums for source in node.inputs):
            if any(node.inputs[position] in from_sums for position in node.op.poles):
                return True
            from_sums.add(node)
    return False


def _share_work(groups: Sequence[Sequence[Node]]) -> bool:
    """Whether separate backward passes from these groups would repeat ops that cost more than a pass saves."""
    passes: Counter[Node] = Counter()
    for group in groups:
        for node in topological(group, tracked_inputs):
            if not (node.op.cheap or node.op.identity) and tracked_inputs(node):
                passes[node] += 1
                if passes[node] > (_MOST_PASSES if node.op.elementwise else 1):
                    return True
    return False
