"""Pickles a tensor: as its values, or, if it is large and lazy, as the graph that computes them."""

import traceback
from typing import Any

import cloudpickle
import numpy as np

from locograd._autodiff.guards import refuse_lost_gradient
from locograd._base.errors import ClusterError, FormatError
from locograd._base.version import __version__
from locograd._graph import Node, Spec
from locograd._graph.form import form_of
from locograd._io.interop.dask_zarr import dask_reader
from locograd._ops.layout import detach
from locograd._ops.sources import Input, input_node
from locograd._ops.storage import Read
from locograd._plan.key import Entry, Structure, describe
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.dask_arrays.reader import DaskReader
from locograd._runtime.recovery.recipe import nodes_of
from locograd._tensor.evaluation import evaluate, from_array
from locograd._tensor.state import STATE
from locograd._tensor.tensor import Tensor, tensor_method

_LARGEST_COMPUTED = 64 << 20  # bytes of a lazy tensor that pickling computes
_DASK_PICKLERS = ("distributed.protocol.pickle", "dask.tokenize")


@tensor_method
def __getstate__(tensor: Tensor) -> dict[str, Any]:
    node, is_variable = tensor._node, tensor.requires_grad and tensor.is_leaf
    refuse_lost_gradient(node, "pickling this tensor", "detach() it first")
    state = {"requires_grad": is_variable, "is_state": tensor._is_state, "attributes": getattr(tensor, "__dict__", {})}
    is_for_dask = _is_dask_pickling()
    is_large = node.spec.nbytes > _LARGEST_COMPUTED and not (is_variable or tensor._is_state)
    if (is_for_dask or is_large) and (graph := _pickle_graph(detach(node), may_wait=not is_for_dask)):
        return state | {"graph": graph, "version": __version__}
    if is_for_dask:
        raise ClusterError(
            "Dask cannot wait for this tensor's values while it pickles a task or its arguments. Pass "
            "client.compute(tensor) for a NumPy array, or pickle.dumps of the tensor or the model"
        )
    return state | {"values": evaluate([detach(node)])[0][0], "chunks": node.spec.chunks, "locales": node.spec.locales}


@tensor_method
def __setstate__(tensor: Tensor, state: dict[str, Any]) -> None:
    if "graph" not in state:
        values = np.require(state["values"], requirements="O")  # an out-of-band buffer is the caller's to change
        node = from_array(values, Spec.of(values.shape, values.dtype, state["chunks"], state["locales"]))
    elif state["version"] == __version__:
        node = _unpickle_graph(state["graph"])
    else:
        raise FormatError(
            f"this tensor was pickled as a lazy graph of locograd {state['version']}, which {__version__} cannot run. "
            "Open it with that version, and write it with to_zarr"
        )
    Tensor.__init__(tensor, node)
    tensor.requires_grad, tensor._is_state = state["requires_grad"], state["is_state"]
    if tensor._is_state:
        STATE[id(tensor)] = tensor
    getattr(tensor, "__dict__", {}).update(state["attributes"])


def _is_dask_pickling() -> bool:
    """A client pickles on its event loop, or holding a lock which that needs: a wait for the cluster would not end."""
    return any(frame.f_globals.get("__name__") in _DASK_PICKLERS for frame, _ in traceback.walk_stack(None))


def _pickle_graph(output: Node, *, may_wait: bool) -> bytes | None:
    """None if it reads what lasts only as long as this process; or if it holds more than it is worth fetching."""
    structure, payloads, origins = describe([output])
    entries = structure.entries
    read = {inputs[0] for form, inputs, *_ in entries if isinstance(form.op, Read) and inputs}
    sources = {i: payloads[i] for i, (_, inputs, *_) in enumerate(entries) if payloads[i] is not None and not inputs}
    held = {i: value for i, value in sources.items() if isinstance(value, np.ndarray | DistributedArray)}
    if may_wait:
        holds_too_much = sum(entries[i][0].spec.nbytes for i in held) >= output.spec.nbytes
    else:
        holds_too_much = any(isinstance(value, DistributedArray) and value.session for value in held.values())
    if holds_too_much or set(sources) - set(held) - read:
        return None
    values = dict(zip(held, evaluate([input_node(held[i], entries[i][0].spec) for i in held])[0], strict=True))
    # Such a reader would pickle itself as a reference to what one cluster has staged for it.
    values |= {i: value.array for i, value in sources.items() if isinstance(value, DaskReader)}
    ops = [(Input(form.spec) if i in sources else form.op, *rest[:2]) for i, (form, *rest) in enumerate(entries)]
    return bytes(cloudpickle.dumps((ops, sources | values, origins)))


def _unpickle_graph(pickled: bytes) -> Node:
    ops, sources, origins = cloudpickle.loads(pickled)
    entries: list[Entry] = []
    for op, inputs, tracked in ops:
        entries.append((form_of(op, tuple(entries[i][0].spec for i in inputs)), inputs, tracked, None))
    payloads = [_payload(sources.get(i), form.spec) for i, (form, *_) in enumerate(entries)]
    return nodes_of(Structure(tuple(entries), ()), payloads, origins, [len(entries) - 1])[0]


def _payload(source: Any, spec: Spec) -> Any:
    if isinstance(source, np.ndarray):
        return from_array(source, spec).payload
    return dask_reader(source, source.dtype) if hasattr(source, "numblocks") else source
