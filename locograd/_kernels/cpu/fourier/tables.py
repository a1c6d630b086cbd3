"""The tables that steer the FFT kernel, which is the same code for every length, kind, sign and scale.

The kernel loads lines into a workspace, transforms them in place by decimation in time with a negative sign, and stores
them. The workspace is a row of *cells*, each a vector of reals; complex *slot* ``i`` is cells ``2 i`` and ``2 i + 1``.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import INT64, DType, complex_dtype
from locograd._ops.fourier.lines import Fft

RADICES = (8, 4, 2, 3, 5, 7)
_SLOTS_IN_CACHE = 256  # a block of so many goes through all its passes while it is in L1


class Tables(NamedTuple):
    """A line is taken as a row of reals, so a complex one has two for each element."""

    zeroed: Array  # the cells that no real is loaded into
    loaded: Array  # the cell that each real of the input goes to
    load_factors: Array
    passes: Array  # rows of a radix, a first slot, a last slot, a span between terms, and a place in `roots`
    roots: Array  # real and imaginary parts in turn
    mirrors: Array  # rows of a slot, the slot that it meets, and where the second result goes
    mirror_roots: Array
    stored: Array  # the cell that each real of the result comes from
    store_factors: Array


def complex_length(op: Fft) -> int:
    """A real line of even length is transformed as a complex one of half the length."""
    return op.n if op.kind == "c2c" or op.n % 2 else op.n // 2


def cell_count(op: Fft) -> int:
    """One slot more than the line is for the highest frequency, and another takes what is ignored."""
    return 2 * (complex_length(op) + 2)


@lru_cache(maxsize=256)
def radices_of(length: int) -> tuple[int, ...] | None:
    """In the order of the passes, or None if `length` has another factor. An eight goes first, without twiddles."""
    found = []
    for radix in RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return (*found[:1], *sorted(found[1:])) if length == 1 else None


@lru_cache(maxsize=32)
def tables_for(op: Fft, radices: tuple[int, ...], dtype: DType) -> Tables:
    length = prod(radices)
    is_halved, natural = length != op.n, np.arange(length + 1)
    scrambled = np.append(_digit_reversal(radices), length)
    loaded, stored = _cells(scrambled[: op.taken]), _cells(natural[: op.given])
    # The conjugate of the transform of the conjugate has the other sign.
    conjugating = np.array([1.0, -op.sign])
    load_factors, store_factors = np.tile(conjugating, op.taken), np.tile(conjugating * op.scale, op.given)
    paired = slice(2 * op.paired[0], 2 * op.paired[1])

    if op.kind == "r2c":
        loaded, load_factors = loaded[: op.n] if is_halved else loaded[::2].copy(), np.ones(op.n)
        store_factors[paired] *= 1 + op.doubled
        store_factors /= 1 + is_halved
    elif op.kind == "c2r":
        stored, store_factors = stored[: op.n] if is_halved else stored[::2].copy(), np.full(op.n, op.scale)
        load_factors[paired] *= (1 + op.doubled) / (1 + is_halved)
        loaded[[1, -1] if is_halved else 1] = cell_count(op) - 1  # imaginary parts that the result does not depend on

    low = np.arange(length // 2 + 1 if is_halved else 0)
    if op.kind == "r2c":
        mirrors, turn = np.stack([low, -low % length, length - low], 1), -1j
    else:
        mirrors, turn = scrambled[np.stack([low, length - low, length - low], 1)], 1j
    twiddles = [_twiddles(radix, prod(radices[:i])) for i, radix in enumerate(radices)]
    places = np.cumsum([0, *map(len, twiddles)]).tolist()
    return Tables(
        np.setdiff1d(np.arange(2 * length + 2), loaded),
        loaded,
        load_factors.astype(dtype),
        np.array(list(_passes(radices, places, 0)), INT64),
        _as_reals(np.concatenate(twiddles), dtype),
        mirrors,
        _as_reals(turn * _roots(low, op.n), dtype),
        stored,
        store_factors.astype(dtype),
    )


def _digit_reversal(radices: Sequence[int]) -> Array:
    """The slot in which each element must start, for the result to come out in order."""
    slots = np.zeros(1, INT64)
    for radix in radices:
        slots = np.add.outer(slots, len(slots) * np.arange(radix)).reshape(-1)
    return slots


def _cells(slots: Array) -> Array:
    return np.add.outer(2 * slots, (0, 1)).reshape(-1)


def _passes(radices: Sequence[int], places: Sequence[int], start: int) -> Iterator[tuple[int, ...]]:
    """For the block from slot `start` on. A large one finishes each of its parts before the next."""
    length, first = prod(radices), 0
    if length > _SLOTS_IN_CACHE:
        for part in range(start, start + length, length // radices[-1]):
            yield from _passes(radices[:-1], places, part)
        first = len(radices) - 1
    for i in range(first, len(radices)):
        yield radices[i], start, start + length, prod(radices[:i]), places[i]


def _twiddles(radix: int, span: int) -> Array:
    return _roots(np.outer(np.arange(span), np.arange(1, radix)).reshape(-1), radix * span)


def _roots(exponents: Array, n: int) -> Array:
    return np.exp(-2j * np.pi * (exponents / n))


def _as_reals(values: Array, dtype: DType) -> Array:
    return values.astype(complex_dtype(dtype)).view(dtype)
