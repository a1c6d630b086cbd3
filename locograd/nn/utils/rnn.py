"""Batches of sequences of different lengths, like `torch.nn.utils.rnn`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.arranging.operands import as_integers, as_tensor, required
from locograd._functions.elementwise import where
from locograd._functions.gather import take
from locograd._functions.manipulation import concatenate
from locograd._functions.padding import pad
from locograd._tensor.host_arrays import copy_to_host
from locograd._tensor.tensor import Tensor, holds_tensors
from locograd.nn._arguments import as_sizes, check_choice
from locograd.nn._packed import PackedSequence, padded_with

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def pad_sequence(
    sequences: Iterable[Any], batch_first: bool = False, padding_value: Any = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stack arrays that differ in their first axis, as ``(longest, batch, ...)`` or with the batch first.

    Examples
    --------
    >>> lg.nn.utils.rnn.pad_sequence([[1, 2, 3], [4]], batch_first=True).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    check_choice("pad_sequence: padding_side", padding_side, ("right", "left"))
    given = list(sequences)
    is_lazy = holds_tensors(given) or any(hasattr(row, "__dask_graph__") for row in given)
    rows: list[Any] = [as_tensor(row) if is_lazy else copy_to_host(row, None) for row in given]
    if not rows or any(not row.ndim or row.shape[1:] != rows[0].shape[1:] for row in rows):
        shapes = list(dict.fromkeys(row.shape for row in rows))[:8]
        raise ShapeError(f"pad_sequence takes arrays that differ only in their first axis, not shapes {shapes}")
    lengths = np.array([len(row) for row in rows])
    steps = np.arange(lengths.max())[:, None] - (lengths.max() - lengths) * (padding_side == "left")
    is_step, positions = (steps >= 0) & (steps < lengths), steps + lengths.cumsum() - lengths
    if batch_first:
        is_step, positions = is_step.T, positions.T
    # Arrays in memory are gathered there, so that no plan depends on the sum of the lengths.
    positions = np.where(is_step, positions, 0)
    x = take(concatenate(rows), positions, 0) if is_lazy else as_tensor(np.concatenate(rows)[positions])
    return where(is_step.reshape(*is_step.shape, *[1] * (x.ndim - 2)), x, as_tensor(padding_value, x.dtype))


def unpad_sequence(padded_sequences: Any, lengths: Any, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`. The `lengths` are computed at once."""
    x = _steps_first("unpad_sequence", padded_sequences, batch_first)
    known = _as_lengths("unpad_sequence", lengths, x, least=0, is_sorted=False).tolist()
    return [x[:length, number] for number, length in enumerate(known)]


def pack_padded_sequence(
    input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack padded sequences, so that a recurrent layer stops at the end of each. Nothing is computed.

    Parameters
    ----------
    input : array_like
        ``(steps, batch, ...)``, or with `batch_first` ``(batch, steps, ...)``.
    lengths : array_like of int
        From 1 to the number of steps. Those in a tensor stay lazy, and are checked when they are computed.
    enforce_sorted : bool
        Refuse lengths that rise.

    Examples
    --------
    >>> packed = lg.nn.utils.rnn.pack_padded_sequence([[4, 0], [1, 2]], [1, 2], True, enforce_sorted=False)
    >>> packed.data.tolist(), packed.batch_sizes.tolist()
    ([1, 4, 2], [2, 1])
    """
    x = _steps_first("pack_padded_sequence", input, batch_first)
    if not x.shape[0] * x.shape[1]:
        raise ShapeError(f"pack_padded_sequence: {x.shape[1]} sequences of {x.shape[0]} steps are nothing to pack")
    ends = _as_lengths("pack_padded_sequence", lengths, x, least=1, is_sorted=enforce_sorted)
    return PackedSequence._of(padded_with(x, ends, 0), ends, bool(enforce_sorted))


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: Any = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded sequences, in their first order, and their lengths.

    Without a `total_length`, they are as long as the longest, so the lengths are computed at once.
    """
    if not isinstance(sequence, PackedSequence):
        raise UnsupportedTypeError(f"pad_packed_sequence takes a PackedSequence, not a {type(sequence).__name__}")
    x, lengths = sequence._padded, sequence._lengths
    if total_length is None:
        total_length = int(sequence._known_lengths("the padded result").max())
    elif as_sizes("pad_packed_sequence: total_length", total_length, 1)[0] < len(x):
        complaint = f"pad_packed_sequence: a sequence is longer than total_length, which is {total_length}"
        lengths = required(lengths, lengths <= total_length, complaint)
    if total_length > len(x):
        x = pad(x, [(0, total_length - len(x)), *[(0, 0)] * (x.ndim - 1)])
    x = padded_with(x[:total_length], lengths, padding_value)
    return x.swapaxes(0, 1) if batch_first else x, lengths.copy()


def pack_sequence(sequences: Iterable[Any], enforce_sorted: bool = True) -> PackedSequence:
    """`pad_sequence`, and then `pack_padded_sequence`."""
    rows = list(sequences)
    return pack_padded_sequence(pad_sequence(rows), [len(row) for row in rows], enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`. The lengths are computed at once."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


def _steps_first(name: str, padded: Any, batch_first: bool) -> Tensor:
    if (x := as_tensor(padded)).ndim < 2:
        raise ShapeError(f"{name}: shape {x.shape} lacks an axis for the steps or for the batch")
    return x.swapaxes(0, 1) if batch_first else x


def _as_lengths(name: str, lengths: Any, x: Tensor, least: int, is_sorted: bool) -> Tensor:
    ends = as_integers(f"{name}: lengths", lengths)
    if ends.shape != x.shape[1:2]:
        raise ShapeError(f"{name}: lengths of shape {ends.shape} do not fit {x.shape[1]} sequences; see batch_first")
    values: Any = ends if holds_tensors([lengths]) else np.asarray(lengths)
    checks = {f"be from {least} to the {len(x)} steps": (values >= least) & (values <= len(x))}
    if is_sorted:
        checks["not rise, unless enforce_sorted=False"] = (values[1:] <= values[:-1]).all()
    for rule, holds in checks.items():
        if isinstance(holds, Tensor):
            ends = required(ends, holds, f"{name}: lengths must {rule}")
        elif not holds.all():
            raise ArgumentError(f"{name}: lengths must {rule}, but they are {values}")
    return ends
