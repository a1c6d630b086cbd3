"""Fetches parameters and optimizer state to the client from a local cluster that is about to close."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import psutil
from dask.utils import format_bytes

from locograd._backends.namespace import Array
from locograd._base.chunks import (
    Region,
    chunk_indices,
    in_batches,
    region_of,
    region_shape,
    region_size,
    region_slices,
    whole,
)
from locograd._base.errors import LocaleLostError, MemoryBudgetError
from locograd._graph import Node, Spec, topological
from locograd._ops.layout import detach, skip_aliases
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.sources import input_node
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import Session
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import local_locale
from locograd._tensor.evaluation import as_state, evaluate
from locograd._tensor.state import STATE
from locograd._tensor.tensor import Tensor

_LARGEST_FETCH = 16 << 20  # a worker may be nearly full, and it copies what it sends
_ALIGNMENT = 64


def fetch_state(session: Session) -> None:
    """Fetches live tensors, and the older values that snapshots hold. What no replay can give stays lost."""

    def is_there(node: Node) -> bool:
        held = [x.payload for x in topological([node]) if isinstance(x.payload, DistributedArray) and x.payload.session]
        return bool(held) and all(item.session is session and item.is_available() for item in held)

    live = [tensor for tensor in list(STATE.values()) if is_there(tensor._node)]
    _compute([tensor for tensor in live if not isinstance(skip_aliases(tensor._node).payload, DistributedArray)])
    found = dict.fromkeys([*(skip_aliases(tensor._node).payload for tensor in live), *session.state.members()])
    wanted = [
        held for held in found if isinstance(held, DistributedArray) and held.session is session and held.is_available()
    ]
    wanted.sort(key=lambda held: held.spec.nbytes)
    in_memory, on_disk = _allocate([held.spec for held in wanted])
    arrays = dict(zip(wanted, [*in_memory, *on_disk], strict=True))
    parts = ((held, region) for held in wanted for region in _regions(held.spec))
    sizes = {(held, region): region_size(region) * held.spec.dtype.itemsize for held, region in parts}
    for batch in in_batches(sizes, _LARGEST_FETCH):
        _fetch(batch, arrays)
    for number, held in enumerate(wanted):
        if held in arrays:
            held.move_to_client(arrays[held])
            held.is_on_disk = number >= len(in_memory)


def _compute(pending: Sequence[Tensor]) -> None:
    """Computes pending changes now: they may need persisted data, which ends with the cluster."""
    try:
        dist_arrays = evaluate((), [detach(tensor._node) for tensor in pending])[1]
    except Exception:  # one that cannot be computed has no value to lose, and must not cost the others theirs
        if len(pending) > 1:
            _compute(pending[::2])
            _compute(pending[1::2])
        return
    for tensor, dist_array in zip(pending, dist_arrays, strict=True):
        tensor._point_at(as_state(dist_array))


def _free_bytes() -> int:
    """Half of what there is: the workers hold their copy until they end, and the model is yet to be used."""
    return int(min(psutil.virtual_memory().available, local_locale("cpu")._capacity)) // 2


def _allocate(specs: Sequence[Spec]) -> tuple[list[Array], list[Array]]:
    """Arrays in memory for the first of `specs`; and for the rest, arrays in a file that goes when they do."""
    free = _free_bytes()
    count = sum(total <= free for total in accumulate(spec.nbytes for spec in specs))
    in_memory = [np.empty(spec.shape, spec.dtype) for spec in specs[:count]]
    if count == len(specs):
        return in_memory, []
    offsets = list(accumulate((-(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT for spec in specs[count:]), initial=0))
    if offsets[-1] > shutil.disk_usage(folder := scratch.folder()).free:
        raise MemoryBudgetError(
            f"{format_bytes(offsets[-1])} of parameters and optimizer state fit neither in memory nor in {folder}, so "
            "the cluster is still open. Save what you need with model.save(path) or lg.save; closing again drops it"
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        pages = np.memmap(file, "uint8", "w+", shape=offsets[-1])
    return in_memory, [np.ndarray(s.shape, s.dtype, pages, at) for s, at in zip(specs[count:], offsets, strict=False)]


def _regions(spec: Spec) -> Iterator[Region]:
    """Regions that cover a value, each small enough to fetch."""
    is_small = spec.nbytes <= _LARGEST_FETCH
    for chunk in (
        [whole(spec.shape)] if is_small else (region_of(spec.edges, index) for index in chunk_indices(spec.edges))
    ):
        yield from _bisect(chunk, _LARGEST_FETCH // spec.dtype.itemsize)


def _bisect(region: Region, size: int) -> Iterator[Region]:
    if region_size(region) <= size:
        yield region
        return
    axis = next(axis for axis, length in enumerate(region_shape(region)) if length > 1)
    start, stop = region[axis]
    for half in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
        yield from _bisect((*region[:axis], half, *region[axis + 1 :]), size)


def _fetch(parts: Sequence[tuple[DistributedArray, Region]], arrays: dict[DistributedArray, Array]) -> None:
    """Fills `parts` of `arrays`. A value that is lost meanwhile is removed from `arrays`."""
    while parts := [(held, region) for held, region in parts if held in arrays]:
        try:
            values = evaluate([_part(held, region) for held, region in parts])[0]
        except LocaleLostError:
            if not (lost := {held for held, _ in parts if not held.is_alive()}):
                raise
            for held in lost:
                del arrays[held]
        else:
            for (held, region), value in zip(parts, values, strict=True):
                arrays[held][region_slices(region)] = value
            return


def _part(held: DistributedArray, region: Region) -> Node:
    node = input_node(held, held.spec)
    for axis, span in enumerate(region):
        node = slice_axis(node, axis, range(*span))
    return node
