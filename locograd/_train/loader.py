"""Batches of rows, which the workers read for themselves."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dask.utils import format_bytes

from locograd._chunks import even_sizes, sizes_of
from locograd._errors import ArgumentError, MemoryBudgetError, ShapeError
from locograd._runtime.locales import machine_of
from locograd._runtime.scratch import Lease
from locograd._runtime.session import current_locales
from locograd._tensor import Tensor, node_of
from locograd._train.order import ShuffledOrder, StoredOrder
from locograd._train.rows import RowPlan


class DataLoader:
    """Iterates over batches of rows: tuples of lazy tensors, cut across the locales.

    Each pass is the next epoch. The order never depends on the cluster.

    Parameters
    ----------
    *tensors : Tensor or array_like
        Of one length. They may be expressions, such as ``x / 255``: only a batch's rows are computed.
    batch_size : int
        Rows in a whole batch, over all locales.
    shuffle : bool
        Cut the store into `lanes` stretches, shuffle the stored chunks within each and the rows within
        each chunk, and draw every batch from all lanes. A chunk is then read about once an epoch, and
        one chunk of each lane is in memory.
    seed : int
    drop_last : bool
        Leave out a short last batch.
    transform : callable, optional
        ``transform(*batch)`` gives the batch to use instead, for augmentation.
    lanes : int
    """

    def __init__(
        self,
        *tensors: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        lanes: int = 32,
    ) -> None:
        nodes = [node_of(tensor) for tensor in tensors]
        if not nodes or not all(node.ndim for node in nodes):
            raise ArgumentError("DataLoader takes one or more tensors, each with its rows along the first axis")
        if len({node.shape[0] for node in nodes}) > 1:
            shapes = " and ".join(str(node.shape) for node in nodes)
            raise ShapeError(f"DataLoader: inputs of shapes {shapes} differ in length; slice them to the same rows")
        for name, value, least in (("batch_size", batch_size, 1), ("lanes", lanes, 1), ("seed", seed, 0)):
            if not hasattr(value, "__index__") or not least <= value < 1 << 64:
                raise ArgumentError(f"DataLoader: {name} must be an integer of at least {least}, not {value!r}")
        self.batch_size, self.shuffle, self.seed, self.lanes = int(batch_size), shuffle, int(seed), int(lanes)
        self.drop_last, self.transform = drop_last, transform
        self._rows = nodes[0].shape[0]
        if not len(self):
            cause = f"drop_last leaves nothing of {self._rows} rows" if self._rows else "the dataset is empty"
            raise ArgumentError(f"DataLoader has no batches: {cause}")
        self._plan = RowPlan(nodes)
        self._position = (0, 0)  # the epoch and batch that come next
        self._resumes = False

    def __len__(self) -> int:
        return self._rows // self.batch_size if self.drop_last else -(-self._rows // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        epoch, first = self._next_pass()
        batches = Epoch(self, epoch)
        for index in range(first, len(self)):
            self._passed(epoch, index)
            yield batches[index]

    def _next_pass(self) -> tuple[int, int]:
        """Its epoch and first batch. A pass that was broken off is not taken up again, unless it was loaded."""
        epoch, first = self._position
        resumes, self._resumes = self._resumes, False
        return (epoch + 1, 0) if first and not resumes else (epoch, first)

    def _passed(self, epoch: int, index: int) -> None:
        self._position = (epoch, index + 1) if index + 1 < len(self) else (epoch + 1, 0)

    def state_dict(self) -> dict[str, int]:
        """Where it stands. After `load_state_dict`, the next pass goes on from there."""
        return {"epoch": self._position[0], "batch": self._position[1], **self._ordering()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        for name, value in self._ordering().items():
            if state[name] != value:
                raise ArgumentError(f"the state is of a loader with {name} {state[name]}, and this one has {value}")
        self._position, self._resumes = (state["epoch"], state["batch"]), True

    def _ordering(self) -> dict[str, int]:
        options = ("batch_size", "shuffle", "seed", "lanes", "drop_last")
        return {"rows": self._rows, **{name: getattr(self, name) for name in options}}


class Epoch:
    """One epoch's batches, by index. The workers keep its open chunks while it or a batch of it lives."""

    def __init__(self, loader: DataLoader, number: int) -> None:
        self._loader, self._lease = loader, Lease()
        plan, locales = loader._plan, current_locales(recent_will_do=True)
        self._order: ShuffledOrder | StoredOrder = StoredOrder()
        needed = plan.open_bytes(1)
        if loader.shuffle:
            edges = plan.stored_edges()
            needed = plan.open_bytes(max(sizes_of(edges))) * -(-min(loader.lanes, len(edges) - 1) // len(locales))
        capacity = min(locale._capacity for locale in locales)
        if needed > capacity:
            raise MemoryBudgetError(
                f"DataLoader would hold {format_bytes(needed)} of open chunks on a locale that has "
                f"{format_bytes(capacity)}. Use fewer lanes, or store fewer rows a chunk. The first input's chunks "
                "decide the order, so put the largest stored array first, and no array in memory"
            )
        if loader.shuffle:
            self._order = ShuffledOrder(edges, loader.lanes, loader.seed, number)
        plan.prepare(room=machine_of(locales).budget // 8)

    def rows_in(self, index: int) -> int:
        return min(self._loader.batch_size, self._loader._rows - index * self._loader.batch_size)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        loader, count = self._loader, self.rows_in(index)
        start = index * loader.batch_size
        shares = even_sizes(count, len(current_locales(recent_will_do=True)))
        batch = tuple(map(Tensor, loader._plan.batch(*self._order.batch(start, start + count), shares, self._lease)))
        if loader.transform is None:
            return batch
        transformed = loader.transform(*batch)
        return (transformed,) if isinstance(transformed, Tensor) else tuple(transformed)
