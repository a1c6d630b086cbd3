"""`Trainer.evaluate` and `Trainer.predict`: running a model in eval mode, in bounded memory."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from locograd._base.chunks import even_sizes
from locograd._base.modes import ModeScope
from locograd._data.row_plan import same_rows, sliced_rows
from locograd._graph import Node, apply, grad_mode, topological
from locograd._ops.layout import rechunk_axis
from locograd._ops.movement.slicing import slice_axis
from locograd._tensor.tensor import Tensor, node_of
from locograd._train.aggregation.totals import Totals, total_loss
from locograd._train.metrics import Metric
from locograd._train.run import compute_metrics, pending_tensors
from locograd._train.step import Batch, aggregate, start_measuring
from locograd._transforms.pytrees import tree_leaves
from locograd.nn import Module

_LARGEST_ACTIVATION = 32 << 20  # bytes of one chunk


def in_eval_mode(model: Module) -> ModeScope:
    modes = ((module, "training", module.training) for module in model.modules())
    return ModeScope((grad_mode, False), *modes, then=model.eval)


def evaluate_batches(batches: Iterable[Batch], metrics: Sequence[Metric]) -> dict[str, float]:
    """The loss of all the batches as one, and the values of copies of `metrics`."""
    metrics = copy.deepcopy(metrics)
    for metric in metrics:
        metric.reset()
    totals: Totals = {}
    for batch in batches:
        (recorded := batch.record()).update_metrics(metrics)
        step = start_measuring([recorded.parts], pending_tensors(metrics))
        totals = aggregate(step.wait(), totals)
        step.update.commit()
    return {"loss": total_loss(totals), **compute_metrics(metrics)}


def predict_in_chunks(forward: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
    """The output, recorded again on chunks of fewer rows if a chunk of some activation would be large."""
    inputs = [
        Tensor(node_of(x)) if isinstance(x, Tensor | np.ndarray) or hasattr(x, "numblocks") else x for x in inputs
    ]
    output = forward(inputs)
    arrays = [x for x in inputs if isinstance(x, Tensor) and x.ndim]
    batched = [x for x in arrays if len(x) == len(arrays[0]) > 0]
    if not batched:
        return output
    outputs = [y._node for y in tree_leaves(output) if isinstance(y, Tensor)]
    if not (smaller := _rechunk_rows([x._node for x in batched], outputs)):
        return output
    return forward([Tensor(smaller[x._node]) if isinstance(x, Tensor) and x._node in smaller else x for x in inputs])


def _rechunk_rows(inputs: Sequence[Node], outputs: Sequence[Node] = ()) -> dict[Node, Node]:
    """`inputs` in chunks that keep all up to `outputs` small; nothing if they are so already.

    It rechunks as early as it can: rechunking the result of ``windows / 255`` would first materialize whole chunks.
    """
    aligned = topological(inputs, same_rows)
    derived = set(aligned)
    for node in topological(outputs):
        if any(source in derived for source in node.inputs):
            derived.add(node)
    rows = max(1, _LARGEST_ACTIVATION * inputs[0].shape[0] // max(1, *(node.spec.nbytes for node in derived)))
    firsts = {node: _rechunk_before_slice(node) for node in aligned if not same_rows(node)}
    if all(new is old for old, new in firsts.items()) and all(max(node.spec.chunks[0]) <= rows for node in aligned):
        return {}
    edges = sorted({edge for node in firsts.values() for edge in accumulate(node.spec.chunks[0], initial=0)})
    sizes = tuple(part for a, b in pairwise(edges) for part in even_sizes(b - a, -((a - b) // rows)))
    rechunked: dict[Node, Node] = {}
    for node in aligned:
        if (value := firsts.get(node)) is None:
            sources = same_rows(node)
            value = apply(node.op, *(rechunked[source] if source in sources else source for source in node.inputs))
            value.origin = node.origin
        rechunked[node] = rechunk_axis(value, 0, sizes)
    return rechunked


def _rechunk_before_slice(node: Node) -> Node:
    if (rows := sliced_rows(node)) is None:
        return node
    source = node.inputs[0]
    rechunked = _rechunk_rows([source])
    return slice_axis(rechunked[source], 0, rows) if rechunked else node
