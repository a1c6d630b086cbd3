"""Batches of rows, which the workers read for themselves."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from locograd._chunks import even_sizes
from locograd._errors import ArgumentError, ShapeError
from locograd._io.rows import stretch_edges
from locograd._runtime.locales import Locale, machine_of
from locograd._runtime.scratch import Lease
from locograd._runtime.session import current_locales
from locograd._tensor import Tensor, node_of
from locograd._train.dealing import Deal
from locograd._train.order import ShuffledOrder
from locograd._train.rows import RowPlan


class DataLoader:
    """Iterates over batches of rows: tuples of lazy tensors, cut across the locales.

    Each pass is the next epoch. The order never depends on the cluster.

    Parameters
    ----------
    *tensors : Tensor or array_like
        Of one length. They may be expressions, such as ``x / 255``, ``x[1:]`` or sliding windows: only a batch's
        rows are computed.
    batch_size : int
        Rows in a whole batch, over all locales.
    shuffle : bool
        Cut the store into `lanes` stretches, shuffle the stored chunks within each and the rows within
        each chunk, and draw every batch from all lanes. A chunk is then read about once an epoch, and
        one chunk of each lane is in memory, with the next if there is room to read ahead.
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
        if any(isinstance(item, tuple) and any(getattr(part, "ndim", 0) for part in item) for item in tensors):
            raise ArgumentError("DataLoader takes each tensor as an argument of its own: (x, y) would be two rows")
        nodes = [node_of(tensor) for tensor in tensors]
        if not nodes or not all(node.ndim for node in nodes):
            raise ArgumentError("DataLoader takes one or more tensors, each with its rows along the first axis")
        if len({node.shape[0] for node in nodes}) > 1:
            shapes = " and ".join(str(node.shape) for node in nodes)
            raise ShapeError(f"DataLoader: inputs of shapes {shapes} differ in length; slice them to the same rows")
        for name, value, least in (("batch_size", batch_size, 1), ("lanes", lanes, 1), ("seed", seed, 0)):
            if not hasattr(value, "__index__") or not least <= value < 1 << 64:
                raise ArgumentError(f"DataLoader: {name} must be an integer of at least {least}, not {value!r}")
        if transform is not None and not callable(transform):
            raise ArgumentError(f"DataLoader: transform must be a function of a batch's tensors, not {transform!r}")
        self.batch_size, self.shuffle, self.seed, self.lanes = int(batch_size), bool(shuffle), int(seed), int(lanes)
        self.drop_last, self.transform = bool(drop_last), transform
        self._rows = nodes[0].shape[0]
        if not len(self):
            cause = f"drop_last leaves nothing of {self._rows} rows" if self._rows else "the dataset is empty"
            raise ArgumentError(f"DataLoader has no batches: {cause}")
        self._plan = RowPlan(nodes)
        self._edges = tuple(stretch_edges(self._plan.leaders, self._rows).tolist())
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
        """Take the position of a loader that gives its rows in the same order. On an error, nothing changes."""
        if missing := [name for name in self.state_dict() if name not in state]:
            raise ArgumentError(f"this is not the state of a DataLoader: it lacks {', '.join(missing)}")
        for name, value in self._ordering().items():
            if state[name] != value:
                raise ArgumentError(f"the state is of a loader with {name} {state[name]}, and this one has {value}")
        epoch, batch = state["epoch"], state["batch"]
        if not all(hasattr(n, "__index__") for n in (epoch, batch)) or epoch < 0 or not 0 <= batch < len(self):
            raise ArgumentError(f"a loader of {len(self)} batches has no batch {batch!r} in an epoch {epoch!r}")
        self._position, self._resumes = (int(epoch), int(batch)), True

    def _ordering(self) -> dict[str, int]:
        options = ("batch_size", "shuffle", "seed", "lanes", "drop_last")
        chunks = len(self._edges) - 1 if self.shuffle else 0
        return {"rows": self._rows, **{name: getattr(self, name) for name in options}, "stored_chunks": chunks}


class Epoch:
    """One epoch's batches, by index. The workers keep its open chunks while it or a batch of it lives."""

    def __init__(self, loader: DataLoader, number: int) -> None:
        self._loader, self._lease = loader, Lease()
        self._order = ShuffledOrder(loader._edges, loader.lanes, loader.seed, number) if loader.shuffle else None
        self._deal = self._dealt(current_locales(recent_will_do=True))

    def _dealt(self, locales: list[Locale]) -> Deal:
        loader, plan = self._loader, self._loader._plan
        deal = Deal(plan.sources, plan.leaders, loader._rows, loader.batch_size, self._order, locales, self._lease)
        plan.prepare(room=machine_of(locales).budget // 8)
        return deal

    def rows_in(self, index: int) -> int:
        return min(self._loader.batch_size, self._loader._rows - index * self._loader.batch_size)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        loader, locales = self._loader, current_locales(recent_will_do=True)
        if tuple(locale.name for locale in locales) != self._deal.locales:
            self._deal = self._dealt(locales)
        start = index * loader.batch_size
        stop = start + self.rows_in(index)
        rows = self._order.batch(start, stop) if self._order else np.arange(start, stop)
        nodes = loader._plan.batch(rows, even_sizes(len(rows), len(locales)), self._deal.requests(rows, stop))
        batch = tuple(map(Tensor, nodes))
        return batch if loader.transform is None else _as_batch(loader.transform(*batch))


def _as_batch(transformed: Any) -> tuple[Tensor, ...]:
    if transformed is None:
        raise ArgumentError("DataLoader: transform returned None; it must return the batch's tensors")
    return tuple(transformed) if isinstance(transformed, tuple | list) else (transformed,)
