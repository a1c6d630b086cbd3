"""A tensor whose chunks are read from storage when they are needed."""

from typing import Any

from locograd._base.chunks import Chunks
from locograd._graph import Spec, apply
from locograd._ops.sources import object_input
from locograd._ops.storage import Read
from locograd._tensor.placement import names_for_new_tensor
from locograd._tensor.tensor import Tensor


def stored_tensor(reader: Any, chunks: Chunks) -> Tensor:
    """`reader` has a `shape`, a `dtype`, and `read(region)`; and for a loader, `stored_chunks`."""
    spec = Spec.of(reader.shape, reader.dtype, chunks, names_for_new_tensor(None))
    return Tensor(apply(Read(spec), object_input(reader)))
