"""`PackedSequence`. It holds padded steps and lengths, so that its shapes, and so the plans, do not depend on those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from locograd._autodiff.jitted import TracerError
from locograd._backends.namespace import Array
from locograd._base.errors import ShapeError
from locograd._functions.arranging.operands import as_integers, as_tensor, positions_along, required
from locograd._functions.elementwise import where
from locograd._functions.gather import take
from locograd._functions.manipulation import broadcast_to
from locograd._functions.sorting import argsort
from locograd._graph import apply
from locograd._ops.indexing.gather import TakeAlong
from locograd._ops.sources import iota
from locograd._tensor.placement import LocaleChoice
from locograd._tensor.tensor import Tensor

_FIELDS = ("data", "batch_sizes", "sorted_indices", "unsorted_indices")


@dataclass(init=False, repr=False, eq=False)  # so that a jitted function can return one
class PackedSequence:
    """A batch of sequences of different lengths, for the recurrent layers. `pack_padded_sequence` makes one.

    It has PyTorch's four fields, and can be made from them, but it holds the sequences padded. The shapes of `data`
    and `batch_sizes` depend on the lengths, so reading either computes the lengths at once.
    """

    _padded: Tensor  # (steps, batch, ...), in the caller's order, and zero after each end
    _lengths: Tensor
    _is_sorted: bool
    _order: Tensor | None  # `sorted_indices`, if they were given

    def __init__(self, data: Any, batch_sizes: Any, sorted_indices: Any = None, unsorted_indices: Any = None) -> None:
        rows, sizes = as_tensor(data), as_integers("PackedSequence: batch_sizes", batch_sizes)
        if sizes.ndim != 1 or not sizes.size or not rows.ndim:
            raise ShapeError(f"PackedSequence: data of shape {rows.shape} and batch_sizes of {sizes.shape} do not fit")
        fits = (sizes.sum() == len(rows)) & (sizes[1:] <= sizes[:-1]).all()
        sizes = required(sizes, fits, f"PackedSequence: batch_sizes must not rise, and must add up to {len(rows)} rows")
        self._is_sorted = sorted_indices is None
        self._order = None if self._is_sorted else as_integers("PackedSequence: sorted_indices", sorted_indices)
        ranks = Tensor(iota(int(sizes[0]))) if self._order is None else argsort(self._order)
        is_step = ranks < sizes[:, None]
        self._lengths = is_step.sum(0)
        steps = take(rows, where(is_step, (sizes.cumsum() - sizes)[:, None] + ranks, 0), 0)
        self._padded = padded_with(steps, self._lengths, 0)

    @classmethod
    def _of(cls, padded: Tensor, lengths: Tensor, is_sorted: bool, order: Tensor | None = None) -> Self:
        packed = object.__new__(cls)
        packed._padded, packed._lengths, packed._is_sorted, packed._order = padded, lengths, is_sorted, order
        return packed

    def _with_padded(self, padded: Tensor) -> Self:
        return self._of(padded, self._lengths, self._is_sorted, self._order)

    def _known_lengths(self, wanted: str) -> Array:
        try:
            return self._lengths.compute()
        except TracerError:
            raise TracerError(
                f"the shape of {wanted} depends on the lengths, which a jitted function cannot read; use "
                "pad_packed_sequence with a total_length"
            ) from None

    @property
    def data(self) -> Tensor:
        """The first steps of all sequences, from the longest to the shortest; then the second ones, and so on."""
        lengths = self._known_lengths("data")
        order = np.argsort(-lengths, kind="stable") if self._order is None else self._order.compute()
        steps, ranks = np.nonzero(np.arange(lengths.max())[:, None] < lengths[order])
        return self._padded[steps, order[ranks]]

    @property
    def batch_sizes(self) -> Tensor:
        """How many sequences have each step."""
        counts = np.bincount(self._known_lengths("batch_sizes"))
        return as_tensor(counts[:0:-1].cumsum()[::-1])

    @property
    def sorted_indices(self) -> Tensor | None:
        """The sequences' positions in the batch, from the longest to the shortest. None if they were packed so."""
        return self._order if self._is_sorted or self._order is not None else argsort(-self._lengths, stable=True)

    @property
    def unsorted_indices(self) -> Tensor | None:
        """The inverse of `sorted_indices`."""
        return None if (order := self.sorted_indices) is None else argsort(order)

    def to(self, locale: LocaleChoice) -> Self:
        """The same sequences on a locale, or spread over a list of them."""
        return self._of(self._padded.to(locale), self._lengths.to(locale), self._is_sorted, self._order)

    def _replace(self, **fields: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in _FIELDS if name not in fields}, **fields)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in _FIELDS)

    def __getitem__(self, index: int) -> Any:
        return getattr(self, _FIELDS[index])

    def __repr__(self) -> str:
        steps, count, *shape = self._padded.shape
        return f"PackedSequence({count} of up to {steps} steps, each {self._padded.dtype} of shape {tuple(shape)})"


def padded_with(x: Tensor, lengths: Tensor, value: Any) -> Tensor:
    """`x`, of ``(steps, batch, ...)``, with `value` after the end of each sequence."""
    is_step = positions_along(x)[:, None] < lengths
    return where(is_step.reshape(*is_step.shape, *[1] * (x.ndim - 2)), x, as_tensor(value, x.dtype))


def steps_at(x: Tensor, positions: Tensor) -> Tensor:
    """Of each sequence in `x`, the steps at its own column of `positions`. Chunks of the batch stay where they are."""
    indices = broadcast_to(positions[..., None], (len(positions), *x.shape[1:]))
    return Tensor(apply(TakeAlong(0), x._node, indices._node))
