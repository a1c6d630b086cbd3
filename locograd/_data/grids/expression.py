"""Reads any region of an expression of stored arrays, such as ``(x[1:] - mean) / std``, where it is wanted."""

from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Region, Shape, region_shape, region_size, region_slices
from locograd._data.sources import CompositeReader
from locograd._graph import Axis, Label, Node, Op, Place, Window, topological
from locograd._graph.form import form_of
from locograd._io.interop.dask_arrays import from_dask, to_dask
from locograd._ops.movement.shape import Reshape
from locograd._ops.storage import Read
from locograd._runtime.client.session import current_session
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor

_LARGEST_SENT = 16 << 10  # bytes of a shared value that goes with every batch


class _Step(NamedTuple):
    """An op without its chunks. Values are numbered: the reader's parts, and then the steps' results."""

    op: Op
    sources: tuple[int, ...]
    inputs: tuple[tuple[tuple[Axis, int], ...], ...]  # the label and the length of each axis
    output: tuple[tuple[Label | None, int], ...]
    lengths: dict[Label, int]

    @staticmethod
    def of(node: Node, sources: tuple[int, ...]) -> "_Step":
        form = form_of(Reshape(node.shape), (node.inputs[0].spec,)) if isinstance(node.op, Reshape) else node.form
        pairs = zip(form.signature.inputs, node.inputs, strict=True)
        inputs = tuple(tuple(zip(axes, x.shape, strict=True)) for axes, x in pairs)
        output = tuple(zip(form.signature.output, node.shape, strict=True))
        return _Step(form.op, sources, inputs, output, form.lengths)

    def place(self, region: Region) -> Place:
        """The least that the op can compute which holds `region`, and what it needs for that."""
        spans = {label: (0, length) for label, length in self.lengths.items()}
        for (label, length), (start, stop) in zip(self.output, region, strict=True):
            if label is not None:
                spans[label] = start * self.lengths[label] // length, -(-stop * self.lengths[label] // length)

        def bounds(axis: Axis, length: int) -> tuple[int, int]:
            if isinstance(axis, Window):
                return axis.reach(*spans[axis.label], length) if axis.label in spans else (0, length)
            if axis is None or axis not in spans:
                return 0, length
            return spans[axis][0] * length // self.lengths[axis], spans[axis][1] * length // self.lengths[axis]

        output, *inputs = (tuple(bounds(*axis) for axis in axes) for axes in (self.output, *self.inputs))
        return Place(output, tuple(inputs))


class ExpressionReader(CompositeReader):
    """Its parts are the readers of the stored arrays, and the nodes that cannot be computed a region at a time.

    Those are *shared*: before it reads, each must be replaced by its `shared_reader`.
    """

    def __init__(self, node: Node) -> None:
        order = topological([node], lambda each: each.inputs if _is_local(each) else ())
        leaves, steps = [each for each in order if not _is_local(each)], list(filter(_is_local, order))
        numbers = {each: number for number, each in enumerate([*leaves, *steps])}
        self.shape: Shape = node.shape
        self.parts = [leaf.inputs[0].payload if _is_stored(leaf) else leaf for leaf in leaves]
        self._dtypes = [each.dtype for each in numbers]
        self._steps = [_Step.of(each, tuple(numbers[x] for x in each.inputs)) for each in steps]

    @property
    def reads_storage(self) -> bool:
        return not all(isinstance(part, Node) for part in self.parts)

    def read(self, region: Region) -> Array:
        first = len(self.parts)
        wanted: list[dict[Region, Array]] = [{} for _ in self._dtypes]
        wanted[-1][region] = None
        for number, step in reversed(list(enumerate(self._steps, first))):
            for each in filter(region_size, wanted[number]):
                for source, needed in zip(step.sources, step.place(each).inputs, strict=True):
                    wanted[source][needed] = None
        last_use = {source: number for number, step in enumerate(self._steps, first) for source in step.sources}
        for number, values in enumerate(wanted):
            for each in values:
                values[each] = self._value(number, each, wanted)
            for source in self._steps[number - first].sources if number >= first else ():
                if last_use[source] == number:
                    wanted[source].clear()
        return wanted[-1][region]

    def _value(self, number: int, region: Region, known: list[dict[Region, Array]]) -> Array:
        if not region_size(region):
            return np.empty(region_shape(region), self._dtypes[number])
        if number < len(self.parts):
            part = self.parts[number]
            return part[region_slices(region)] if isinstance(part, np.ndarray) else part.read(region)
        step = self._steps[number - len(self.parts)]
        place = step.place(region)
        operands = [known[source][needed] for source, needed in zip(step.sources, place.inputs, strict=True)]
        with np.errstate(all="ignore"):
            result = np.asarray(step.op.forward(HOST, *[place] * step.op.positional, *operands))
        return result[region_slices(region, place.output)]


def shared_reader(node: Node) -> Any:
    """Computes `node`. A small value travels with its reader. Dask holds a large one, and restores what is lost."""
    if node.spec.nbytes <= _LARGEST_SENT:
        return evaluate([node])[0][0]
    array, session = to_dask(Tensor(node)), current_session()
    return (
        from_dask(session.client.persist(array) if session else array.persist(scheduler="threads"))
        ._node.inputs[0]
        .payload
    )


def _is_stored(node: Node) -> bool:
    return type(node.op) is Read and node.cached is None and node.spec.nbytes > 0


def _is_local(node: Node) -> bool:
    """Whether a chunk of it needs only a few chunks of its inputs."""
    op, form = node.op, node.form
    if node.payload is not None or node.cached is not None or not hasattr(op, "forward") or form.is_partial:
        return False
    if op.reads_storage or op.fixed_chunks or op.is_users or any(x.dtype.kind == "O" for x in node.inputs):
        return False
    return op.rearranges or all(
        isinstance(axis, Window) or axis in form.lengths or not x.spec.splits(i)
        for x, axes in zip(node.inputs, form.signature.inputs, strict=True)
        for i, axis in enumerate(axes)
    )
