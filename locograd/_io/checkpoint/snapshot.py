"""The state to be saved, taken apart into its JSON tree and its arrays."""

import re
from dataclasses import dataclass
from typing import Any

from locograd._base.chunks import Shape, sizes_of
from locograd._graph import Node
from locograd._io.checkpoint.arrays import grid_for
from locograd._io.checkpoint.documents import DOCUMENT
from locograd._io.checkpoint.tree import Keys, encode_tree, label_of
from locograd._ops.layout import skip_aliases
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import current_locales, current_session
from locograd._runtime.common.locales import machine_of
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor

_LONGEST_NAME = 100
_STATES_IN_BUDGET = 6  # as steps go on, it is one more beside theirs


@dataclass
class SavedArray:
    """One array of a snapshot. The client writes it if it has the `values`, or can have them without computing."""

    name: str
    label: str
    grid: Shape
    node: Node | None  # unless it is a NumPy array
    values: Any  # a NumPy array, a node or None

    @property
    def source(self) -> Any:
        return self.values if self.node is None else self.node


class StateSnapshot:
    """Tensors are values, so this copies none of them."""

    def __init__(self, state: Any) -> None:
        self._arrays: dict[int, SavedArray] = {}  # by the id of its source
        self._taken = {DOCUMENT}
        self.tree = encode_tree(state, self._add)
        self.arrays = list(self._arrays.values())
        self.is_detached = False

    def detach(self) -> bool:
        """Makes it ready to be written by another thread, while this one goes on. False if memory is too short."""
        machine, nbytes = machine_of(current_locales(allow_cached=True)), 0
        for spec in (array.node.spec for array in self.arrays if array.node):
            nbytes += spec.nbytes // (len(machine.names) if spec.is_chunked else 1)
        if _STATES_IN_BUDGET * nbytes > machine.budget:
            return False
        for array in self.arrays:
            if array.node is None:
                array.values = array.values.copy()
            elif (held := _held(array.node)) is not None and getattr(held, "session", None) is None:
                array.values = array.node
        if current_session() is None:  # two plans in one process would change each other's number of BLAS threads
            lazy = [array for array in self.arrays if array.values is None]
            for array, values in zip(lazy, evaluate([array.source for array in lazy])[0], strict=True):
                array.values = values
        self.is_detached = True
        return True

    def _add(self, value: Any, keys: Keys) -> str:
        node = skip_aliases(value._node) if isinstance(value, Tensor) else None
        source = value if node is None else node
        if id(source) not in self._arrays:  # tied weights are stored once
            grid = grid_for(source.shape if node is None else _largest_chunk(node), source.dtype)
            values = value if node is None else None
            self._arrays[id(source)] = SavedArray(self._name_for(keys), label_of(keys), grid, node, values)
        return self._arrays[id(source)].name

    def _name_for(self, keys: Keys) -> str:
        """A readable name that is safe, and unlike the others, on any file system."""
        stem = re.sub(r"[^A-Za-z0-9_.-]", "_", ".".join(map(str, keys)))[:_LONGEST_NAME].strip("._") or "value"
        name, count = stem, len(self._taken)
        while name.lower() in self._taken:
            name, count = f"{stem}-{count}", count + 1
        self._taken.add(name.lower())
        return name


def _held(node: Node) -> Any:
    return node.cached or node.payload


def _largest_chunk(node: Node) -> Shape:
    """The shape of its largest chunk as it is held: training may leave a slice of an unchunked value on each locale."""
    held = _held(node)
    edges = held.arrangement.edges if isinstance(held, DistributedArray) else node.spec.edges
    return tuple(max(sizes_of(axis)) for axis in edges)
