"""Dask's collection protocol for tensors, by which `dask.compute`, `dask.persist` and `client.compute` take them.

xarray and `dask.array` take any array that is a collection for a Dask array, and would lose its gradient. The protocol
has no way to say otherwise, so a tensor looks at who is asking, and tells those two that it is none.
"""

import sys
import threading
import uuid
from collections.abc import Mapping
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import dask.threaded
import numpy as np
from dask.base import is_dask_collection
from dask.task_spec import Alias

from locograd._base.chunks import Chunks, edges_of
from locograd._base.errors import UnsupportedTypeError
from locograd._graph import Node
from locograd._io.interop.dask_arrays import from_dask, to_dask
from locograd._ops.layout import layout_like
from locograd._runtime.client.distributed_array import DistributedArray, join_chunks
from locograd._tensor.evaluation import persist_nodes, with_value
from locograd._tensor.tensor import Tensor, node_of, tensor_method

_GO_BETWEENS = ("dask.base.", "dask.tokenize.", "dask.utils.")
_ARRAY_LIBRARIES = ("xarray.", "dask.array.")


class _Names(threading.local):
    """The name of a node's keys, until Dask has them. Each computation gets another: it may read a rewritten file."""

    def __init__(self) -> None:
        self.of: WeakKeyDictionary[Node, str] = WeakKeyDictionary()


_NAMES = _Names()
_SOURCES: WeakKeyDictionary[DistributedArray, Node] = WeakKeyDictionary()  # a replay needs them, and holds none


def _is_for_array_library(frame: FrameType | None) -> bool:
    while frame and (module := f"{frame.f_globals.get('__name__')}.").startswith(_GO_BETWEENS):
        frame = frame.f_back
    return frame is not None and module.startswith(_ARRAY_LIBRARIES)


def _keys(name: str, chunks: Chunks) -> list[Any]:
    return [(name, *index) for index in np.ndindex(*map(len, chunks))]


@tensor_method
def __dask_graph__(tensor: Tensor) -> Any:
    caller = sys._getframe(1)
    if caller.f_code is is_dask_collection.__code__:  # which only compares it with None, so nothing need be planned
        return None if _is_for_array_library(caller) else {}
    from dask.highlevelgraph import HighLevelGraph

    array, keys = to_dask(tensor), __dask_keys__(tensor)
    aliases = {key: Alias(key, (array.name, *key[1:])) for key in keys}
    return HighLevelGraph.from_collections(keys[0][0], aliases, dependencies=[array])


@tensor_method
def __dask_layers__(tensor: Tensor) -> tuple[str]:
    return (_NAMES.of.setdefault(tensor._node, f"tensor-{uuid.uuid4().hex}"),)


@tensor_method
def __dask_keys__(tensor: Tensor) -> list[Any]:
    return _keys(*__dask_layers__(tensor), tensor.chunks)


@tensor_method
def __dask_tokenize__(tensor: Tensor) -> str:
    if _is_for_array_library(sys._getframe(1)):  # it is about to wrap the tensor in an array that it cannot compute
        raise UnsupportedTypeError(
            "Dask cannot hold a tensor in an array; give it the tensor's to_dask() or compute(). To rechunk an xarray "
            "object that tensors back, call chunk(..., chunked_array_type='locograd')"
        )
    return uuid.uuid4().hex


@tensor_method
def __dask_postcompute__(tensor: Tensor) -> tuple[Any, tuple[Any, ...]]:
    _NAMES.of.pop(tensor._node, None)  # Dask asks for this last
    return _join, (tensor.dtype, tensor.chunks)


@tensor_method
def __dask_postpersist__(tensor: Tensor) -> tuple[Any, tuple[Any, ...]]:
    return _rebuild, (node_of(tensor),)


def _join(blocks: list[Any], dtype: Any, chunks: Chunks) -> Any:
    shape, filled = tuple(map(sum, chunks)), [block for block in blocks if block.size]
    return join_chunks(dtype, [edges_of(sizes) for sizes in chunks], filled) if filled else np.empty(shape, dtype)


def _rebuild(graph: Mapping[Any, Any], node: Node, rename: Mapping[str, str] | None = None) -> Tensor:
    """A tensor of the chunks that Dask has persisted. A gradient still flows through `node`."""
    import dask.array  # slow to import

    name = next(iter(graph))[0]
    if rename is not None or set(graph) != set(_keys(name, node.spec.chunks)):
        return Tensor(node)  # from `dask.optimize` or the like: nothing was computed
    array = dask.array.Array(graph, name, node.spec.chunks, meta=np.empty((0,) * node.ndim, node.dtype))
    value = layout_like(from_dask(array)._node, node.spec)
    if not node.tracked:
        return Tensor(value)
    dist_array = persist_nodes([value])[0].payload
    _SOURCES[dist_array] = value
    return Tensor(with_value(node, dist_array))


Tensor.__dask_optimize__ = None
Tensor.__dask_scheduler__ = staticmethod(dask.threaded.get)
