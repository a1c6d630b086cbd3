"""`lg.compute`, `lg.persist` and `lg.explain`, which take several tensors at once, as Dask's do."""

from typing import Any

from locograd._base.modes import ModeScope
from locograd._plan.explain import Explanation, explanation_of
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.loops import is_while, loop_of, pending_loops
from locograd._runtime.dispatch import prepare
from locograd._tensor.evaluation import evaluate, persist_nodes
from locograd._tensor.tensor import Tensor, node_of


def compute(*tensors: Tensor) -> tuple[Any, ...]:
    """Compute `tensors` together, so that shared work is done once, and return a tuple of NumPy arrays.

    Examples
    --------
    >>> x = lg.arange(4, chunks=2)
    >>> lg.compute(x.sum(), x * 2)
    (array(6), array([0, 2, 4, 6]))
    """
    return tuple(evaluate([node_of(tensor) for tensor in tensors])[0])


def persist(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Compute `tensors` together, and return equal tensors whose chunks stay in memory on their locales."""
    return tuple(map(Tensor, persist_nodes([node_of(tensor) for tensor in tensors])))


def explain(*tensors: Tensor) -> Explanation:
    """Describe how `tensors` would be computed on the current cluster, without computing anything.

    Returns
    -------
    Explanation
        Prints as a summary. Its fields are `stages`, `locales`, `tasks`, `bytes_moved` (between locales),
        `peak_memory` (an estimate for the fullest locale, in bytes), `gathers` (the ops that need a chunked
        axis whole), `scans` (the lengths of long scans, whose work the other fields leave out) and `collectives`
        (how each bucket of values is exchanged, in work on a model's resident state).
    """
    nodes = [node_of(tensor) for tensor in tensors]
    loops = pending_loops(nodes)
    results = [member for members in loops.values() for member in members]
    # It is planned as if the long scans had run.
    with ModeScope(*((member, "cached", DistributedArray(member.spec, member.spec.edges)) for member in results)):
        outputs = [*nodes, *(x for loop in loops for x in loop.inputs if x.payload is None)]
        plan = prepare(outputs, may_stay=True)[0].plan
    scans = dict.fromkeys(loop_of(bundle)[:2] for bundle in loops if not is_while(bundle))  # with its gradient
    return explanation_of(plan, [loop.length for loop, _ in scans])
