"""Arithmetic on vectors that are lists of tensors, one for each parameter, and the bounds that they are kept in."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import COMPLEXES, FLOAT64, accumulator
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.creation import tensor
from locograd._functions.elementwise import add, maximum, minimum, where
from locograd._ops.layout import detach
from locograd._tensor.tensor import Tensor, node_of
from locograd.optim._update import Update

Vector: TypeAlias = list[Tensor]


def compute_vectors(fetch: Sequence[Tensor], *vectors: Vector) -> tuple[list[Array], list[Vector]]:
    """In one computation, fetch the values of `fetch`, and persist `vectors` on the locales."""
    held = [[part.detach() for part in vector] for vector in vectors]
    nodes = [item._node for item in fetch]
    update = Update({part: part._node for vector in held for part in vector}, nodes)
    values = dict(zip(dict.fromkeys(nodes), update.wait(), strict=False))
    update.commit()
    return [values[node] for node in nodes], held


def to_accumulator_dtype(part: Tensor) -> Tensor:
    return part.astype(accumulator(part.dtype))


def real_parts(vector: Iterable[Tensor]) -> Vector:
    """A complex parameter counts as two real ones."""
    return [part for x in vector for part in ((x.real, x.imag) if x.dtype in COMPLEXES else (x,))]


def total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(add, (to_accumulator_dtype(term).sum().astype(FLOAT64) for term in terms))


def dot(a: Vector, b: Vector) -> Tensor:
    return total(to_accumulator_dtype(x) * y for x, y in zip(real_parts(a), real_parts(b), strict=True))


def largest(vector: Iterable[Tensor]) -> Tensor:
    return reduce(maximum, ((abs(x).max() if x.size else x.sum()).astype(FLOAT64) for x in real_parts(vector)))


class Bounds:
    """A lower and an upper bound for each parameter."""

    def __init__(self, bounds: Any, parameters: Sequence[Tensor]) -> None:
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise ArgumentError("LBFGS: bounds is one pair (low, high), each a number, an array or None")
        if any(parameter.dtype in COMPLEXES for parameter in parameters):
            raise UnsupportedTypeError("LBFGS: complex parameters have no bounds; fit their parts as real parameters")
        lows, highs = _side(bounds[0], -np.inf, parameters), _side(bounds[1], np.inf, parameters)
        self._sides = list(zip(lows, highs, strict=True))
        if total((~(low <= high)).astype(FLOAT64) for low, high in self._sides).item():
            raise ArgumentError("LBFGS: a lower bound is above its upper bound, or is NaN; use None for no bound")

    def clip(self, values: Vector) -> Vector:
        return [minimum(maximum(x, low), high) for x, (low, high) in zip(values, self._sides, strict=True)]

    def blocked_mask(self, values: Vector, direction: Vector) -> Vector:
        """Where `values` are at or beyond a bound that `direction` points out of."""
        return [
            ((x <= low) & (d < 0)) | ((x >= high) & (d > 0))
            for x, d, (low, high) in zip(values, direction, self._sides, strict=True)
        ]

    def project(self, values: Vector, direction: Vector) -> Vector:
        """`direction`, with zeros where it would leave the bounds."""
        return zero_where(self.blocked_mask(values, direction), direction)


def zero_where(masks: Vector, vector: Vector) -> Vector:
    return [where(mask, 0, part) for mask, part in zip(masks, vector, strict=True)]


def _side(bound: Any, default: float, parameters: Sequence[Tensor]) -> Vector:
    if isinstance(bound, Mapping) and not set(bound) <= set(parameters):
        raise ArgumentError("LBFGS: a dict of bounds has a key that is not one of the parameters")
    side = []
    for parameter in parameters:
        given = bound.get(parameter) if isinstance(bound, Mapping) else bound
        given = default if given is None else given
        shape: tuple[int, ...] = np.shape(given)
        trailing = zip(shape[::-1], parameter.shape[::-1], strict=False)
        if len(shape) > parameter.ndim or any(length not in (1, full) for length, full in trailing):
            raise ShapeError(
                f"LBFGS: a bound of shape {shape} does not fit a parameter of shape {parameter.shape}; "
                "give each parameter its own in a dict, {parameter: bound}"
            )
        value = tensor(given, parameter.dtype, chunks=parameter.chunks if shape == parameter.shape else None)
        side.append(Tensor(detach(node_of(value))))
    return side
