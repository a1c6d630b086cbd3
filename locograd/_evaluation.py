"""When values are computed and what is then remembered: the rules of laziness, on nodes."""

import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from locograd._backend import Array
from locograd._control.reading import note_read
from locograd._graph import Node, Spec, topological
from locograd._ops.layout import alias, unaliased
from locograd._ops.sources import given
from locograd._runtime.dispatch import finished, start
from locograd._runtime.holding import Holding, joined
from locograd._runtime.locales import machine_of
from locograd._runtime.recipe import recipe_for
from locograd._runtime.session import current_locales, current_session

_MOST_LOSSES = 16
_LARGEST_ARGUMENT = 256  # bytes of a client's array that travel with every run, rather than once


class BackwardPass:
    """Scalar losses and their gradients, which one run computes together. It keeps none of them alive."""

    def __init__(self, losses: Sequence[Node], gradients: Sequence[Node]) -> None:
        self._losses, self._gradients = ([weakref.ref(node) for node in nodes] for nodes in (losses, gradients))
        for node in (*losses, *gradients):
            node.backward_pass = self

    def attach(self, scalar: Node) -> None:
        """Treat a number made from the gradients, such as their norm, as one more loss."""
        self._losses.append(weakref.ref(scalar))
        scalar.backward_pass = self

    def losses(self) -> list[Node]:
        return [node for member in self._losses if (node := member()) and node.backward_pass]

    def gradients(self) -> list[Node]:
        return [node for member in self._gradients if (node := member())]


def with_twins(output: Node) -> tuple[Node, list[Node]]:
    """An equal of `output` for its gradients to keep, and the losses that it does not refer to.

    Those are `output` and the scalars just behind it, as in ``(loss / 4).backward()``. They can drop their graphs.
    """

    def scalars(node: Node) -> list[Node]:
        return [x for x in node.inputs if x.tracked and not x.ndim and x.inputs and not x.owner]

    if output.owner or output.spec.size != 1:
        return output, []
    losses = topological([output], scalars)
    twins: dict[Node, Node] = {}
    for node in losses if len(losses) <= _MOST_LOSSES else [output]:
        twins[node] = Node(node.form, tuple(twins.get(x, x) for x in node.inputs), True, node.origin)
    return twins[output], list(twins)


def passes_behind(nodes: Iterable[Node]) -> list[BackwardPass]:
    """The nearest backward passes that `nodes` depend on."""
    reached = topological(nodes, lambda node: () if node.backward_pass or node.is_known else node.inputs)
    return list(dict.fromkeys(node.backward_pass for node in reached if node.backward_pass))


def from_array(array: Array, spec: Spec) -> Node:
    """An input node that takes `array` as its own."""
    return given(array if array.nbytes <= _LARGEST_ARGUMENT else Holding.of_array(array, spec), spec)


def as_state(holding: Holding) -> Node:
    """An input node for part of a model or an optimizer, which a local cluster hands back as it closes."""
    if holding.session:
        holding.session.state.add(holding)
    return given(holding, holding.spec)


def settle(loss: Node, value: Array) -> None:
    """Replace a loss by its value, for everything that refers to it."""
    if loss.shared:
        loss.cached = Holding.of_array(value, loss.spec)
    else:
        loss.become(given(value, loss.spec))


def evaluate(
    fetch: Sequence[Node], keep: Sequence[Node] = (), *, as_futures: bool = False
) -> tuple[list[Array], list[Holding]]:
    """Fresh arrays for `fetch`, and holdings for `keep`.

    A backward pass that they need runs once: its loss, and its gradients if they fit, are remembered.
    """
    for node in fetch:
        note_read(node)
    at_hand = [_at_hand(node) for node in fetch]
    asked = [node for node, value in zip(fetch, at_hand, strict=True) if value is None]
    if not asked and not keep:
        return at_hand, []
    losses, gradients = _worth_remembering([*asked, *keep])
    fetched = list(dict.fromkeys([*asked, *losses]))
    kept = list(dict.fromkeys([*keep, *(node for node in gradients if node not in set(fetched))]))
    run = start(fetched, kept, as_futures=as_futures)
    values = dict(zip(fetched, finished(run), strict=True))
    holdings = dict(zip(kept, run.kept, strict=True))
    for node in [*losses, *gradients]:
        node.cached = holdings.get(node) or Holding.of_array(values[node].copy(), node.spec)
    return (
        [
            value if value is not None else values[node].copy() if fetch.count(node) > 1 else values[node]
            for node, value in zip(fetch, at_hand, strict=True)
        ],
        [holdings[node] for node in keep],
    )


def persisted(nodes: Sequence[Node]) -> list[Node]:
    """Computed equals of `nodes`. Only those that a gradient flows through keep their graph."""
    results = []
    recipes = [None if node.tracked or not current_session() else recipe_for(node) for node in nodes]
    for node, recipe, holding in zip(nodes, recipes, evaluate((), nodes, as_futures=True)[1], strict=True):
        holding.recipe = recipe
        results.append(alias(node, tracked=True) if node.tracked else given(holding, node.spec))
        results[-1].cached = holding if node.tracked else None
    return results


def _at_hand(node: Node) -> Array | None:
    """A copy of the value, if the client has it."""
    node = unaliased(node)
    value = node.cached or node.payload
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Holding) and value.arrays is not None:
        return joined(node.dtype, value.arrangement.edges, list(value.arrays.values()))
    return None


def _worth_remembering(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    passes = passes_behind(nodes)
    losses = [loss for item in passes for loss in item.losses() if not loss.is_known]
    gradients = [node for item in passes for node in item.gradients() if not node.is_known]
    if not gradients:
        return losses, []
    machine = machine_of(current_locales(recent_will_do=True))
    room, fitting = machine.budget / 4, []
    for node in sorted(gradients, key=lambda node: node.spec.nbytes):
        room -= node.spec.nbytes / (len(machine.names) if node.spec.is_cut else 1)
        fitting += [node] * (room >= 0)
    return losses, fitting
