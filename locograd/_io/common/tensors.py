"""Makes a lazy tensor from a reader of stored data, and reads such tensors into the locales' memory."""

from collections.abc import Sequence
from typing import Any

from locograd._base.chunks import Chunks
from locograd._graph import Node, Spec, apply
from locograd._ops.sources import object_input
from locograd._ops.storage import Read
from locograd._tensor.evaluation import as_state, evaluate
from locograd._tensor.placement import names_for_new_tensor
from locograd._tensor.tensor import Tensor


def stored_tensor(reader: Any, chunks: Chunks) -> Tensor:
    """A lazy tensor over `reader`, which has `shape`, `dtype`, ``read(region)`` and, for a loader, `stored_chunks`."""
    spec = Spec.of(reader.shape, reader.dtype, chunks, names_for_new_tensor(None))
    return Tensor(apply(Read(spec), object_input(reader)))


def load_into_state(nodes: Sequence[Node]) -> list[Node]:
    """Computes `nodes` together and keeps the values on the locales, so that they no longer depend on their files."""
    distinct = list(dict.fromkeys(nodes))
    known = dict(zip(distinct, map(as_state, evaluate((), distinct, as_futures=True)[1]), strict=True))
    return [known[node] for node in nodes]
