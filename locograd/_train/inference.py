"""Running a model without training it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from locograd._chunks import even_sizes
from locograd._grad_mode import no_grad
from locograd._graph import topological
from locograd._ops.layout import cut_along
from locograd._tensor import Tensor, node_of
from locograd._train.run import results, tensors_of
from locograd._train.stepping import Batch
from locograd.metrics import Metric
from locograd.nn import Module
from locograd.optim._update import Update

_LARGEST_ACTIVATION = 32 << 20  # bytes of one chunk


@contextmanager
def in_eval_mode(model: Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def evaluated(batches: Iterable[Batch], metrics: Sequence[Metric]) -> dict[str, float]:
    """The mean loss, and the values of copies of `metrics`."""
    metrics = copy.deepcopy(metrics)
    for metric in metrics:
        metric.reset()
    total, rows = 0.0, 0
    for batch in batches:
        loss = batch.loss(metrics)
        update = Update({tensor: tensor._node for tensor in tensors_of(metrics)}, [loss._node])
        total += update.wait()[0].item() * batch.rows
        rows += batch.rows
        update.commit()
    return {"loss": total / rows, **results(metrics)}


def predicted(forward: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
    """The output, recorded again on chunks of fewer rows if a chunk of some activation would be large."""
    inputs = [Tensor(node_of(x)) if isinstance(x, Tensor | np.ndarray) else x for x in inputs]
    output = forward(inputs)
    arrays = [x for x in inputs if isinstance(x, Tensor) and x.ndim]
    batched = [x for x in arrays if len(x) == len(arrays[0]) > 0]
    if not batched:
        return output
    derived = {x._node for x in batched}
    for node in topological(tensor._node for tensor in _tensors_in(output)):
        if any(source in derived for source in node.inputs):
            derived.add(node)
    rows = max(1, _LARGEST_ACTIVATION * len(batched[0]) // max(1, *(node.spec.nbytes for node in derived)))
    if all(max(x.chunks[0]) <= rows for x in batched):
        return output
    sizes = tuple(part for size in batched[0].chunks[0] if size for part in even_sizes(size, -(-size // rows)))
    cut = {id(x): Tensor(cut_along(x._node, 0, sizes)) for x in batched}
    return forward([cut.get(id(x), x) for x in inputs])


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, dict | list | tuple):
        for item in output.values() if isinstance(output, dict) else output:
            yield from _tensors_in(item)
