"""`DataLoader`, and the batches of one of its epochs."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import even_sizes
from locograd._base.errors import ArgumentError, ShapeError
from locograd._data.assignment import Assignment
from locograd._data.buckets import BucketedOrder
from locograd._data.order import DEFAULT_STREAMS, SampledOrder, ShuffledOrder, default_width
from locograd._data.row_plan import RowPlan
from locograd._data.selection import Selection
from locograd._data.sequences import Sequences
from locograd._data.sources import Segments, segment_edges
from locograd._data.transform import apply_transform
from locograd._data.versions import PinnedVersions
from locograd._functions.dispatch.labels import labelled_among
from locograd._runtime.client.session import current_locales
from locograd._runtime.common.locales import Locale, machine_of
from locograd._runtime.common.scratch import Lease
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio; its multiples lie far apart


class DataLoader:
    """Iterates over batches of rows, as tuples of lazy tensors that are split across the locales.

    The workers read the rows from storage themselves, so the data may be larger than memory. Each pass is the next
    epoch, and ``len(loader)`` counts its batches. The order never depends on the cluster.

    Parameters
    ----------
    *tensors : Tensor, array_like or Sequences
        Of one length. They may be expressions, such as ``x / 255``, ``x[1:]``, sliding windows or `Patches`: only
        a batch's rows are computed.
    batch_size : int
        Rows in a whole batch, over all locales.
    shuffle : bool, default False
        Give the rows in a new random order each epoch. Up to thousands of stored chunks, from all over the store,
        are open at once, on the locales' disks if they do not fit in memory. A chunk is read about once an epoch.
    seed : int, optional
        By default the order follows `lg.random.seed`, or the run that is resumed.
    drop_last : bool, default False
        Leave out a short last batch.
    transform : callable, optional
        ``transform(*batch)`` gives the batch to use instead, for augmentation.
    lanes : int, optional
        Open only this many chunks at once, in memory. That mixes a sorted store less well.
    indices : array_like of int or bool, optional
        An epoch is these rows, in this order unless it is shuffled. Only their chunks are read. See `random_split`.
    weights : array_like, optional
        One for each row of the tensors. An epoch is then as many draws as there are rows, or `indices`, with
        replacement and in proportion to the weights. They come in a random order, whatever `shuffle` is.
    bucket_by_length : bool, default False
        Shuffle so that a batch's rows of the first `Sequences` have about the same length, and need little padding.

    Examples
    --------
    >>> [x.tolist() for (x,) in lg.DataLoader(lg.arange(5) * 10, batch_size=2)]
    [[0, 10], [20, 30], [40]]
    """

    def __init__(
        self,
        *tensors: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        lanes: int | None = None,
        indices: Any = None,
        weights: Any = None,
        bucket_by_length: bool = False,
    ) -> None:
        self._sequences = {i: item for i, item in enumerate(tensors) if isinstance(item, Sequences)}
        tensors = tuple(item._values if isinstance(item, Sequences) else item for item in tensors)
        if any(isinstance(item, tuple) and any(getattr(part, "ndim", 0) for part in item) for item in tensors):
            raise ArgumentError("DataLoader takes each tensor as an argument of its own: (x, y) would be two rows")
        _check_labels((*tensors, weights, *(a for item in self._sequences.values() for a in item._labelled)))
        nodes = [node_of(tensor) for tensor in tensors]
        if not nodes or not all(node.ndim for node in nodes):
            raise ArgumentError("DataLoader takes one or more tensors, each with its rows along the first axis")
        if len({node.shape[0] for node in nodes}) > 1:
            shapes = " and ".join(str(node.shape) for node in nodes)
            raise ShapeError(f"DataLoader: inputs of shapes {shapes} differ in length; slice them to the same rows")
        self._given = {name: value for name, value in (("lanes", lanes), ("seed", seed)) if value is not None}
        for name, value in {"batch_size": batch_size, **self._given}.items():
            least = int(name != "seed")
            if not hasattr(value, "__index__") or not least <= value < 1 << 64:
                raise ArgumentError(f"DataLoader: {name} must be an integer of at least {least}, not {value!r}")
        if transform is not None and not callable(transform):
            raise ArgumentError(f"DataLoader: transform must be a function of a batch's tensors, not {transform!r}")
        self.batch_size, self.shuffle = int(batch_size), bool(shuffle) or weights is not None
        if bucket_by_length and not (self._sequences and self.shuffle):
            raise ArgumentError("DataLoader: bucket_by_length needs shuffle=True, and an input that is lg.Sequences")
        self.bucket_by_length = bool(bucket_by_length)
        self._seed, self.lanes = (None if value is None else int(value) for value in (seed, lanes))
        self._steps_before = STREAM.steps_taken
        self.drop_last, self.transform = bool(drop_last), transform
        self._rows = nodes[0].shape[0]
        is_whole = not self._rows or (indices is None and weights is None)
        self._selection = None if is_whole else Selection(self._rows, indices, weights)
        self._length = self._selection.length if self._selection else self._rows  # of an epoch, in rows
        if not len(self):
            cause = f"drop_last leaves nothing of {self._length} rows" if self._rows else "the dataset is empty"
            raise ArgumentError(f"DataLoader has no batches: {cause}")
        self._inputs = nodes
        self._use_plan(RowPlan(nodes))
        self._position = (0, 0)  # the epoch and batch that come next
        self._resumes = False

    def _use_plan(self, plan: RowPlan) -> None:
        self._plan = plan
        edges = segment_edges(self._plan.order_sources, self._rows)
        self._edges = tuple(edges.tolist())
        self._edges_digest = f"{zlib.crc32(edges.astype('<i8').tobytes()):08x}"
        segments = Segments.between(edges, self._selection.counts(edges) > 0 if self._selection else None)
        regions = (source.regions(segments) for source in self._plan.sources)
        sizes = (int((b - a).max()) * s.row_bytes for s, (a, b) in zip(self._plan.sources, regions, strict=True))
        height = self._selection.height(edges) if self._selection else int(np.diff(edges).max())
        height = self._length if self.bucket_by_length else height  # a pool needs many open rows, in any chunks
        self._default_width = default_width(len(segments.starts), height, sum(sizes))

    @property
    def seed(self) -> int:
        """The seed of the shuffle. The default is fixed at first use, and shifts no other random numbers."""
        if self._seed is None:
            # Counting steps gives a loader that is made anew for each epoch a new order. Seeding restarts the count.
            steps = min(self._steps_before, STREAM.steps_taken)
            self._seed = (STREAM.seed + steps * _GOLDEN) % (1 << 64) if self.shuffle else 0
        return self._seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed = self._given["seed"] = int(value)

    def __len__(self) -> int:
        return self._length // self.batch_size if self.drop_last else -(-self._length // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        epoch, first = self._next_pass()
        batches = Epoch(self, epoch)
        for index in range(first, len(self)):
            self._mark_given(epoch, index)
            yield batches[index]

    def _next_pass(self) -> tuple[int, int]:
        """The next pass's epoch and first batch. An abandoned pass is not taken up again, unless it was loaded."""
        epoch, first = self._position
        resumes, self._resumes = self._resumes, False
        return (epoch + 1, 0) if first and not resumes else (epoch, first)

    def _mark_given(self, epoch: int, index: int) -> None:
        self._position = (epoch, index + 1) if index + 1 < len(self) else (epoch + 1, 0)

    def state_dict(self) -> dict[str, Any]:
        """Return the next epoch and batch, and all that decides the order of the rows, as JSON values."""
        return {"epoch": self._position[0], "batch": self._position[1], **self._ordering()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict` of a loader with the same order. On an error, nothing changes.

        If this loader was given no `seed` or no `lanes`, it takes those from `state` too.
        """
        adopted = copy(self)
        adopted._adopt(state)
        for name in ("indices", "weights", "sequences", "bucket_by_length", "streams_reshapes"):
            if "rows" in state and (name in state) != (name in adopted._ordering()):
                has, lacks = ("with", "has none") if name in state else ("without", "has them")
                raise ArgumentError(f"the state is of a loader {has} {name}, and this one {lacks}")
        state = {"chunk_edges": adopted._edges_digest, **state}  # the first release did not save them
        if missing := [name for name in adopted.state_dict() if name not in state]:
            raise ArgumentError(f"this is not the state of a DataLoader: it lacks {', '.join(missing)}")
        for name, value in adopted._ordering().items():
            if state[name] != value:
                raise ArgumentError(f"the state is of a loader with {name} {state[name]}, and this one has {value}")
        epoch, batch = state["epoch"], state["batch"]
        if not all(hasattr(n, "__index__") for n in (epoch, batch)) or epoch < 0 or not 0 <= batch < len(self):
            raise ArgumentError(f"a loader of {len(self)} batches has no batch {batch!r} in an epoch {epoch!r}")
        self._adopt(state)
        self._position, self._resumes = (int(epoch), int(batch)), True

    def _adopt(self, ordering: Mapping[str, Any]) -> None:
        """Take from a saved ordering what the program left open."""
        if ordering.get("shuffle", self.shuffle) == self.shuffle:
            saved = {name: value for name, value in ordering.items() if name not in self._given}
            self._seed, self.lanes = saved.get("seed", self._seed), saved.get("lanes", self.lanes)
            # The first release, which always had lanes, held every reshape. Its chunks then had no part in the order.
            was_held = ordering.get("lanes") and "streams_reshapes" not in ordering
            if was_held and self.shuffle and self._plan.streams_reshapes and ordering.get("rows") in (None, self._rows):
                self._use_plan(RowPlan(self._inputs, holds_reshapes=True))

    def _ordering(self) -> dict[str, Any]:
        options: tuple[str, ...] = ("batch_size", "shuffle", "seed", "lanes", "drop_last")
        chunks: dict[str, Any] = {"stored_chunks": len(self._edges) - 1 if self.shuffle else 0}
        if self.shuffle:
            chunks["chunk_edges"] = self._edges_digest
        if self.shuffle and self.lanes is None:
            chunks["open_chunks"] = min(DEFAULT_STREAMS * self._default_width, len(self._edges) - 1)
        if self.shuffle and self._plan.streams_reshapes:
            chunks["streams_reshapes"] = True
        if self.bucket_by_length:
            options += ("bucket_by_length",)
        return {"rows": self._rows, **{name: getattr(self, name) for name in options}, **chunks, **self._digests()}

    def _digests(self) -> dict[str, str]:
        """Of the `indices`, the `weights` and the lengths of sequences, where they are given."""
        lengths = "; ".join(f"{item._digest} in tensor {i}" for i, item in self._sequences.items())
        return (self._selection.digests if self._selection else {}) | ({"sequences": lengths} if lengths else {})

    def _spread_rows(self, count: int) -> Array:
        """Up to `count` ascending rows, evenly spread over those that it can give."""
        total = len(self._selection.ascending) if self._selection else self._rows
        places = np.linspace(0, total - 1, count).round().astype(np.int64)
        return np.unique(self._selection.ascending[places] if self._selection else places)

    def _sample(self, rows: Array) -> tuple[Tensor, ...]:
        """These ascending rows, without the transform. Only their chunks are read."""
        locales, versions = current_locales(allow_cached=True), PinnedVersions(self._inputs)
        assignment = self._assign(len(rows), None, None, Lease(), versions, locales)
        nodes = self._plan.batch(rows, even_sizes(len(rows), len(locales)), assignment.requests(rows, self._rows))
        return tuple(map(Tensor, nodes))

    def _assign(
        self,
        size: int,
        selection: Selection | None,
        order: ShuffledOrder | None,
        lease: Lease,
        versions: PinnedVersions,
        locales: list[Locale],
    ) -> Assignment:
        """Who reads what for batches of `size`. It also computes the values that they share."""
        plan, may_spill = self._plan, order is not None and self.lanes is None
        plan.prepare(machine_of(locales).budget // 8, versions.key)
        sources = [replace(source, reader=versions.pinned(plan.prepared(source.reader))) for source in plan.sources]
        return Assignment(
            sources, plan.order_sources, self._rows, size, selection, order, locales, lease, may_spill=may_spill
        )

    def _order(self, epoch: int) -> ShuffledOrder | None:
        if not self.shuffle:
            return None
        # With the bits that lg.random draws from the same seed, it would sort the rows by a random tensor.
        by_default = (DEFAULT_STREAMS, self.seed ^ _GOLDEN, self._default_width)
        streams, seed, width = by_default if self.lanes is None else (self.lanes, self.seed, 1)
        drawn = self._selection.draw(self._edges, self.seed, epoch) if self._selection else None
        if self.bucket_by_length:
            lengths = self._sequences[min(self._sequences)]._lengths
            counts, rows_at = drawn or (np.diff(self._edges), np.asarray)  # of all rows, each is at its own position
            return BucketedOrder(lengths, self.batch_size, counts, rows_at, streams, seed, epoch, width)
        if drawn:
            return SampledOrder(*drawn, streams, seed, epoch, width)
        return ShuffledOrder(self._edges, streams, seed, epoch, width)


class Epoch:
    """Gives one epoch's batches by index. The workers keep its open chunks while it, or a batch of it, lives."""

    def __init__(self, loader: DataLoader, number: int) -> None:
        self._loader, self._versions, self._order = loader, PinnedVersions(loader._inputs), loader._order(number)
        self._assign = partial(
            loader._assign, loader.batch_size, loader._selection, self._order, Lease(), self._versions
        )
        self._assignment = self._assign(current_locales(allow_cached=True))

    def rows_in(self, index: int) -> int:
        return min(self._loader.batch_size, self._loader._length - index * self._loader.batch_size)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        loader, locales = self._loader, current_locales(allow_cached=True)
        self._versions.check(index, is_last=index == len(loader) - 1)
        if tuple(locale.name for locale in locales) != self._assignment.locales:
            self._assignment = self._assign(locales)
        start = index * loader.batch_size
        stop = start + self.rows_in(index)
        if self._order:
            rows = self._order.batch(start, stop)
        else:
            rows = loader._selection.indices[start:stop].copy() if loader._selection else np.arange(start, stop)
        shares = even_sizes(len(rows), len(locales))
        nodes = loader._plan.batch(rows, shares, self._assignment.requests(rows, stop))
        for i, sequences in reversed(loader._sequences.items()):
            nodes[i : i + 1] = sequences._batch(nodes[i], rows, shares)
        batch = tuple(map(Tensor, nodes))
        return batch if loader.transform is None else apply_transform(loader.transform, batch)


def _check_labels(inputs: Sequence[Any]) -> None:
    """Batches have no labels, and pair by position. Other labels, as of a forecast's targets, are meant so."""
    for a, b in combinations(labelled_among(inputs), 2):
        own, other = (getattr(array, "indexes", {}) for array in (a, b))
        differing = (dim for dim in own if dim in other and not own[dim].equals(other[dim]))
        mixed = [dim for dim in differing if own[dim].sort_values().equals(other[dim].sort_values())]
        if mixed or (a.dims != b.dims and set(a.dims) == set(b.dims)):
            what = f"labels along {mixed[0]!r}" if mixed else f"dimensions, {a.dims} and {b.dims},"
            raise ShapeError(
                f"DataLoader pairs its inputs by position, but two have the same {what} in different orders; "
                "use b.reindex_like(a).transpose(*a.dims), or pass their data if that is meant"
            )
