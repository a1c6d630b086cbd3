"""The reference evaluator, which runs every op on whole arrays with no planner.

It is the oracle that tests compare the planner with. The client also uses it for a few small values.
"""

from collections.abc import Callable, Sequence

import numpy as np

from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.chunks import whole
from locograd._base.modes import in_context_copy
from locograd._graph.node import Node, topological
from locograd._graph.op import Place


@in_context_copy
def evaluate_whole(outputs: Sequence[Node], value_of: Callable[[Node], Array], xp: Namespace = HOST) -> list[Array]:
    """The values of `outputs`; `value_of` gives those of the nodes with a payload."""
    values: dict[Node, Array] = {}
    for node in topological(outputs):
        if node.payload is not None:
            values[node] = value_of(node)
            continue
        place = Place(whole(node.shape), tuple(whole(source.shape) for source in node.inputs))
        arguments = [place] * node.op.positional + [values[source] for source in node.inputs]
        with np.errstate(all="ignore"):
            values[node] = xp.asarray(xp.run(node.op.forward, arguments))
    return [values[node] for node in outputs]
