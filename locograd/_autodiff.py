"""Reverse-mode differentiation, from a graph to more graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from locograd._dtypes import HALVES
from locograd._errors import GradientError
from locograd._graph import Node, grad_mode, in_recorded_order, keeping_origin, recording, topological
from locograd._graph.bundle import Member
from locograd._graph.node import of_gradient
from locograd._ops.elementwise import Elementwise, add, call, cast, mul_no_nan, where
from locograd._ops.layout import Rechunk, alias, laid_out_like
from locograd._ops.reduce import sum_to
from locograd._ops.shape import filled


def tracked_inputs(node: Node) -> list[Node]:
    return [source for source in node.inputs if source.tracked]


def gradients(output: Node, seed: Node, wrt: Sequence[Node]) -> list[Node]:
    """The gradient of ``sum(output * seed)`` in each of `wrt`, with that node's spec."""
    return _completed(_with_late_factors(output, seed, wrt) or _backpropagate({output: seed}, wrt), wrt)


def pull_back(seeds: Sequence[tuple[Node, Node]], wrt: Sequence[Node]) -> list[Node]:
    """Like `gradients`, for several outputs, each with its seed."""
    summed: dict[Node, Node] = {}
    for output, seed in seeds:
        summed[output] = add(summed[output], seed) if output in summed else seed
    return _completed(_backpropagate(summed, wrt), wrt)


def _completed(found: Mapping[Node, Node], wrt: Sequence[Node]) -> list[Node]:
    return [laid_out_like(found[node], node.spec) if node in found else filled(0, node.spec) for node in wrt]


def _backpropagate(seeds: Mapping[Node, Node], wrt: Collection[Node], stop: Collection[Node] = ()) -> dict[Node, Node]:
    """The gradients of those of `wrt` that the seeded nodes depend on, by paths not through `stop`."""
    order = in_recorded_order(seeds, lambda node: () if node in stop else tracked_inputs(node))
    relevant = set(wrt)
    for node in order:
        if node not in stop and any(source in relevant for source in node.inputs):
            relevant.add(node)

    grads: dict[Node, Any] = dict(seeds)
    for node in reversed(order):
        wanted = [source.tracked and source in relevant for source in node.inputs]
        if node not in grads or node in stop or not any(wanted):
            continue
        if isinstance(node.op, Member):
            grads.setdefault(node.inputs[0], {})[node.op] = grads[node]
            continue
        if not hasattr(node.op, "backward") and not hasattr(node.op, "decomposed"):
            raise GradientError(f"{node.op.name} has no gradient; detach its inputs")
        with recording(track=grad_mode.get(), origin=of_gradient(node.origin)):
            rule = getattr(node.op, "backward", _through_decomposition)
            parts = rule(grads[node], node, *node.inputs)
            for source, part, needed in zip(node.inputs, parts, wanted, strict=True):
                if needed and part is not None:
                    part = _fitted(part, source)
                    grads[source] = add(grads[source], part) if source in grads else part
    return {node: grads[node] for node in wrt if node in grads}


def _through_decomposition(grad: Node, out: Node, *inputs: Node) -> list[Node | None]:
    """The gradients of a fused op that has no rule of its own."""
    with keeping_origin(track=True):
        apart = [alias(node, tracked=node.tracked) for node in inputs]
        result = out.op.decomposed(*apart)
    found = _backpropagate({result: grad}, apart, stop=set(apart))
    return [found.get(node) for node in apart]


def _fitted(grad: Node, node: Node) -> Node:
    """`grad` with broadcasting and promotion undone, and where the node is if that matters."""
    grad = cast(sum_to(grad, node.shape), node.dtype)
    return laid_out_like(grad, node.spec) if node.spec.is_cut or node.spec.locales else grad


def _with_late_factors(loss: Node, seed: Node, wrt: Sequence[Node]) -> dict[Node, Node] | None:
    """Gradients in which factors that need a pass over cut data are applied last, or None.

    In ``sum(errors) / count``, the backward pass would wait for the count, and so need the data a
    second time. By linearity it can start from 1, beside the forward pass, and be scaled afterwards.
    """
    # The scaling has no right derivative where the factor is zero, and an unscaled sum overflows a half type.
    if loss.spec.size != 1 or grad_mode.get() or any(n.dtype in HALVES for n in topological([loss], tracked_inputs)):
        return None

    def ends_a_pass(node: Node) -> bool:
        return any(source.spec.size != 1 for source in tracked_inputs(node))

    head = topological([loss], lambda node: () if ends_a_pass(node) else tracked_inputs(node))
    sums = [node for node in head if ends_a_pass(node)]
    factors = _backpropagate({loss: seed}, [*sums, *wrt], stop=set(sums))
    late = [
        node for node in sums if node in factors and any(source.spec.is_cut for source in topological([factors[node]]))
    ]
    early = {node: factors[node] for node in sums if node in factors and node not in late}
    if not late or set(sums) & set(wrt) or _share_work([*([node] for node in late), list(early)]):
        return None

    terms = [{node: factors[node] for node in wrt if node in factors}, _backpropagate(early, wrt)]
    for total in late:
        unscaled = _backpropagate({total: filled(1, total.spec)}, wrt)
        factor = sum_to(factors[total], ())
        terms.append({node: _scaled(grad, factor) for node, grad in unscaled.items()})
    result: dict[Node, Node] = {}
    for term in terms:
        for node, grad in term.items():
            result[node] = add(result[node], grad) if node in result else grad
    return result


def _scaled(grad: Node, factor: Node) -> Node:
    """The product, which is zero if either side is, as it would be had the factor gone first."""
    return where(call("equal", factor, 0), 0, mul_no_nan(grad, cast(factor, grad.dtype)))


def _share_work(groups: Sequence[Sequence[Node]]) -> bool:
    """Whether separate backward passes from these groups would repeat an op that costs more than a pass saves."""
    seen: set[Node] = set()
    for group in groups:
        nodes = {
            node
            for node in topological(group, tracked_inputs)
            if node.spec.is_cut and not (node.op.cheap or isinstance(node.op, Elementwise | Rechunk))
        }
        if nodes & seen:
            return True
        seen |= nodes
    return False
