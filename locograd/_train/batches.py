"""Gives a `Trainer` an epoch's batches, from a `DataLoader` or from any other iterable."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, TypeAlias

from locograd._base.chunks import even_sizes
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._data.loader import DataLoader, Epoch
from locograd._functions.creation import tensor
from locograd._runtime.client.session import current_locales
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.pytrees import tree_leaves, tree_map

_END = object()
_PARTS = ("sampler", "batch_sampler", "dataset")  # of PyTorch's loader, which may want to know the epoch
_REMEDY = "pass a list, a DataLoader, or an object whose __iter__ starts anew"


class LazyBatch(NamedTuple):
    load: Callable[[], Sequence[Any]]
    rows: int


class BatchIterable:
    """An iterable of batches, with those of a `DataLoader`'s attributes that a run's identity is made from."""

    shuffle, transform = False, None

    def __init__(self, iterable: Iterable[Any]) -> None:
        kind = type(iterable).__name__
        if not isinstance(iterable, Iterable) or _is_array(iterable) or isinstance(iterable, str | bytes | Mapping):
            raise UnsupportedTypeError(f"the trainer takes an lg.DataLoader or an iterable of batches, not a {kind}")
        # A class of the program's own may rewind in its `__iter__`. If it does not, its second epoch raises.
        start = getattr(type(iterable), "__iter__", None)
        if isinstance(iterable, Iterator) and (not inspect.isfunction(start) or start is Iterator.__iter__):
            raise UnsupportedTypeError(f"a {kind} can be iterated only once, so later epochs would be empty; {_REMEDY}")
        self.iterable: Any = iterable

    def batches(self, epoch: int | None, first: int, draws: Callable[[int], Any]) -> Iterator[LazyBatch]:
        """`draws(index)` is a context manager, within which that item is read."""
        with draws(-1):
            for owner in (self.iterable, *(getattr(self.iterable, name, None) for name in _PARTS)):
                if epoch is not None and owner is not None and hasattr(owner, "set_epoch"):
                    owner.set_epoch(epoch)
            items = iter(self.iterable)
        given = 0
        for index in count():
            with draws(index):
                if (item := next(items, _END)) is _END:
                    break
            batch = tuple(item) if isinstance(item, tuple | list) else (item,)
            if (rows := _rows_of(batch)) and (given := given + 1) > first:
                # It is copied now, since the iterable may fill the same arrays again for the next one.
                yield LazyBatch(partial(tuple, tree_map(partial(_as_tensor, rows), batch)), rows)
        if not given:
            kind = type(self.iterable).__name__
            raise ArgumentError(f"the {kind} gave no batches. If it can be iterated only once, {_REMEDY}")

    def samples(self) -> list[DataLoader]:
        """The arrays of the first, middle and last batches of a list. Other iterables may differ at each pass."""
        items = self.iterable if isinstance(self.iterable, list | tuple) else ()
        chosen = [items[index] for index in sorted({0, len(items) // 2, len(items) - 1}) if items]
        arrays = [x for x in tree_leaves(chosen) if _is_array(x) and x.shape and x.shape[0]]
        return [DataLoader(x, batch_size=x.shape[0]) for x in arrays]

    def _ordering(self) -> dict[str, Any]:
        sizes = {"batches": length_of(self.iterable), "rows": length_of(getattr(self.iterable, "dataset", None))}
        size = getattr(self.iterable, "batch_size", None)
        return {**sizes, "batch_size": size if isinstance(size, int) else None}

    def _adopt(self, ordering: Mapping[str, Any]) -> None:
        """Its order is its own."""


Loader: TypeAlias = DataLoader | BatchIterable


def as_loader(batches: Any) -> Loader:
    return batches if isinstance(batches, DataLoader | BatchIterable) else BatchIterable(batches)


def length_of(items: Any) -> int | None:
    """Of an iterable it is only a hint: PyTorch's may be wrong for an ``IterableDataset``, or raise."""
    try:
        return len(items.iterable if isinstance(items, BatchIterable) else items)
    except (TypeError, NotImplementedError):
        return None


class EpochBatches:
    """An epoch's batches, from its `first` on. With a `seed`, what an iterable draws depends on its position alone."""

    def __init__(self, loader: Loader, epoch: int | None = None, first: int = 0, seed: int | None = None) -> None:
        def draws(index: int) -> Any:
            return nullcontext() if seed is None else STREAM.seeded(hash((seed, epoch or 0, index + 1)))

        if isinstance(loader, DataLoader):
            by_index = Epoch(loader, epoch or 0)
            self._batches: Iterator[LazyBatch] = (
                LazyBatch(partial(by_index.__getitem__, index), by_index.rows_in(index))
                for index in range(first, len(loader))
            )
        else:
            self._batches = loader.batches(epoch, first, draws)
        self._ahead: list[LazyBatch] = []
        self.position = first

    def __iter__(self) -> Iterator[LazyBatch]:
        while self.has_more():
            self.position += 1
            yield self._ahead.pop()

    def has_more(self) -> bool:
        self._ahead = self._ahead or list(islice(self._batches, 1))
        return bool(self._ahead)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _rows_of(batch: Sequence[Any]) -> int:
    for leaf in tree_leaves(batch):
        if _is_array(leaf) and leaf.shape:
            return int(leaf.shape[0])
    kinds = ", ".join(type(item).__name__ for item in batch[:5])
    raise UnsupportedTypeError(f"a batch is a tuple of arrays with their rows first, but this one holds ({kinds})")


def _as_tensor(rows: int, value: Any) -> Any:
    """An array of the client's is split across the locales, as a `DataLoader`'s batch is."""
    if not _is_array(value) or getattr(getattr(value, "dtype", None), "kind", "f") in "OSU":
        return value
    if isinstance(value, Tensor) or hasattr(value, "numblocks") or value.shape[:1] != (rows,):
        return Tensor(node_of(value))
    return tensor(value, chunks={0: even_sizes(rows, len(current_locales(allow_cached=True)))})
