"""`from_dask` and `to_dask`. Neither computes anything."""

from math import isnan
from typing import Any

import numpy as np

from locograd._autodiff.guards import refuse_lost_gradient
from locograd._base.chunks import as_chunks
from locograd._base.dtypes import as_dtype
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._io.common.tensors import stored_tensor
from locograd._io.interop.dask_zarr import dask_reader
from locograd._ops.layout import detach
from locograd._runtime.dask_arrays.export import as_dask_graph
from locograd._tensor.tensor import Tensor, node_of, tensor_method


def from_dask(a: Any) -> Tensor:
    """Wrap a Dask array as a lazy tensor with the same chunks.

    A locale computes each chunk whenever it needs it. What many chunks share, like the mean in ``a - a.mean(0)``,
    Dask computes once and keeps for as long as the tensor lives. Persisted chunks go from worker to worker.

    Examples
    --------
    >>> import dask.array as da
    >>> lg.from_dask(da.arange(5, chunks=2)).chunks
    ((2, 2, 1),)
    """
    import dask.array  # slow to import

    if not isinstance(a, dask.array.Array):
        remedy = "use from_xarray" if hasattr(a, "dims") else "a Dask data frame has to_dask_array(lengths=True)"
        raise UnsupportedTypeError(f"from_dask takes a Dask array, not a {type(a).__name__}; {remedy}")
    if unknown := [axis for axis, length in enumerate(a.shape) if isnan(length)]:
        raise ShapeError(
            f"from_dask: {a.name} has unknown chunk sizes along axes {unknown}; call compute_chunk_sizes() on it first"
        )
    dtype = as_dtype(a.dtype)
    chunks = as_chunks(a.chunks, a.shape, dtype)
    # Dask arrays can be assigned to, so this takes a handle of its own on the graph.
    return stored_tensor(dask_reader(dask.array.Array(a.dask, a.name, chunks, meta=a), dtype), chunks)


Tensor._from_dask = from_dask  # for Dask arrays that are given where a tensor is expected


@tensor_method
def to_dask(tensor: Tensor) -> Any:
    """Convert a tensor to a lazy Dask array with the same chunks.

    No gradient flows through it. If the tensor depends on values that a cluster holds, compute it there.

    Examples
    --------
    >>> (lg.arange(4, chunks=2) * 2).to_dask().compute()
    array([0, 2, 4, 6])
    """
    import dask.array
    from dask.highlevelgraph import HighLevelGraph

    node = node_of(tensor)
    refuse_lost_gradient(node, "to_dask", "Use locograd's functions on the tensor, or detach() it first")
    node = detach(node)
    name, tasks, used = as_dask_graph(node)
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=used)
    return dask.array.Array(graph, name, node.spec.chunks, meta=np.empty((0,) * node.ndim, node.dtype))
