"""Computes nodes by way of the runtime, and decides which results are cached on them."""

import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from locograd._autodiff.guards import check_read
from locograd._autodiff.jitted import has_jitted_call
from locograd._backends.namespace import Array
from locograd._graph import Node, Spec, topological
from locograd._ops.layout import alias, skip_aliases
from locograd._ops.sources import input_node
from locograd._runtime.client.distributed_array import DistributedArray, join_chunks
from locograd._runtime.client.session import current_locales
from locograd._runtime.common.locales import machine_of
from locograd._runtime.dispatch import start

_MOST_LOSSES = 16
_LARGEST_ARGUMENT = 256  # bytes of a client's array that travel with every computation, rather than once


class BackwardPass:
    """Ties scalar losses to their gradients, so that they are computed together. It keeps none of them alive."""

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


def copy_losses(output: Node) -> tuple[Node, list[Node]]:
    """A copy of `output` for its gradients to refer to, and the loss nodes that are thus free to drop their graphs.

    Those are `output` and the scalars just behind it, as in ``(loss / 4).backward()``.
    """

    def scalars(node: Node) -> list[Node]:
        return [x for x in node.inputs if x.tracked and not x.ndim and x.inputs and not x.owner]

    if output.owner or output.spec.size != 1:
        return output, []
    losses = topological([output], scalars)
    copies: dict[Node, Node] = {}
    for node in losses if len(losses) <= _MOST_LOSSES else [output]:
        copies[node] = Node(node.form, tuple(copies.get(x, x) for x in node.inputs), True, node.origin)
    return copies[output], list(copies)


def passes_behind(nodes: Iterable[Node]) -> list[BackwardPass]:
    """The nearest backward passes that `nodes` depend on."""
    reached = topological(nodes, lambda node: () if node.backward_pass or node.is_known else node.inputs)
    return list(dict.fromkeys(node.backward_pass for node in reached if node.backward_pass))


def from_array(array: Array, spec: Spec) -> Node:
    """An input node that takes `array` as its own."""
    return input_node(array if array.nbytes <= _LARGEST_ARGUMENT else DistributedArray.of_array(array, spec), spec)


def as_state(dist_array: DistributedArray) -> Node:
    """An input node for part of a model or an optimizer, which a local cluster hands back as it closes."""
    if dist_array.session:
        dist_array.session.state.add(dist_array)
    return input_node(dist_array, dist_array.spec)


def replace_by_value(loss: Node, value: Array) -> None:
    """Replace a loss by its value, for everything that refers to it."""
    if loss.shared:
        loss.cached = DistributedArray.of_array(value, loss.spec)
    else:
        loss.become(input_node(value, loss.spec))


def evaluate(
    fetch: Sequence[Node], keep: Sequence[Node] = (), *, as_futures: bool = False
) -> tuple[list[Array], list[DistributedArray]]:
    """Computes nodes together: NumPy arrays for those in `fetch`, and distributed arrays for those in `keep`.

    A backward pass that they need runs once: its loss, and its gradients if they fit, are remembered.
    """
    for node in fetch:
        check_read(node)
    known = [_client_value(node) for node in fetch]
    asked = [node for node, value in zip(fetch, known, strict=True) if value is None]
    if not asked and not keep:
        return known, []
    losses, gradients = _results_to_cache([*asked, *keep])
    fetched = list(dict.fromkeys([*asked, *losses]))
    kept = list(dict.fromkeys([*keep, *(node for node in gradients if node not in set(fetched))]))
    repeated = not as_futures and has_jitted_call([*asked, *keep])
    execution = start(fetched, kept, repeated=repeated, as_futures=as_futures, may_stay=not as_futures)
    values = dict(zip(fetched, execution.wait(), strict=True))
    dist_arrays = dict(zip(kept, execution.kept, strict=True))
    for node in [*losses, *gradients]:
        node.cached = dist_arrays.get(node) or DistributedArray.of_array(values[node].copy(), node.spec)
    return (
        [
            value if value is not None else values[node].copy() if fetch.count(node) > 1 else values[node]
            for node, value in zip(fetch, known, strict=True)
        ],
        [dist_arrays[node] for node in keep],
    )


def value_of(node: Node) -> Array:
    if type(node.payload) is np.ndarray:  # as a jitted call's small result is
        check_read(node)
        return node.payload.copy()
    return evaluate([node])[0][0]


def persist_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Computes `nodes`, and gives equal ones."""
    return list(map(with_value, nodes, evaluate((), nodes, as_futures=True)[1]))


def with_value(node: Node, dist_array: DistributedArray) -> Node:
    """An equal node that has its computed value. It keeps its graph only if a gradient flows through it."""
    if not node.tracked:
        return input_node(dist_array, node.spec)
    result = alias(node, tracked=True)
    result.cached = dist_array
    return result


def _client_value(node: Node) -> Array | None:
    """A copy of the value, if the client has it."""
    node = skip_aliases(node)
    value = node.cached or node.payload
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, DistributedArray) and value.arrays is not None:
        return join_chunks(node.dtype, value.arrangement.edges, list(value.arrays.values()))
    return None


def _results_to_cache(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    passes = passes_behind(nodes)
    losses = [loss for item in passes for loss in item.losses() if not loss.is_known]
    gradients = [node for item in passes for node in item.gradients() if not node.is_known]
    if not gradients:
        return losses, []
    machine = machine_of(current_locales(allow_cached=True))
    free_bytes, fitting = machine.budget / 4, []
    for node in sorted(gradients, key=lambda node: node.spec.nbytes):
        free_bytes -= node.spec.nbytes / (len(machine.names) if node.spec.is_chunked else 1)
        fitting += [node] * (free_bytes >= 0)
    return losses, fitting
