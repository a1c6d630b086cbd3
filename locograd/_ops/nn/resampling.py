"""Linear and cubic interpolation along a chunked axis, and its adjoint. A chunk needs only a halo of its neighbours."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64, INT64
from locograd._graph import Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.blocks import Bounds, replace_at

_CUBIC_SLOPE = -0.75  # of Keys' kernel at a distance of one
_WEIGHTS_AT_ONCE = 1 << 14  # those of all terms would be many times the size of a long signal's chunk


def cubic_weights(tap: int, d: Any) -> Any:
    """Of the neighbour `tap`, from -1 to 2, which lies at the distance `d`."""
    if tap in (0, 1):
        return ((_CUBIC_SLOPE + 2) * d - (_CUBIC_SLOPE + 3)) * d * d + 1
    return _CUBIC_SLOPE * (d - 1) * (d - 2) ** 2


@dataclass(frozen=True)
class Sampling:
    """Of `count` samples of an axis, the ``j``th is at ``(j + shift) * spacing[0] / spacing[1] - shift``."""

    length: int
    count: int
    spacing: tuple[float, float]  # a fraction, so that whole positions are exact
    shift: float
    cubic: bool

    @property
    def radius(self) -> int:
        return 1 + self.cubic

    def position(self, sample: Any) -> Any:
        return (sample + self.shift) * self.spacing[0] / self.spacing[1] - self.shift

    def sample(self, position: Any) -> Any:
        return (position + self.shift) * self.spacing[1] / self.spacing[0] - self.shift

    def taps(self, xp: Any, samples: Array) -> Iterator[tuple[Array, Array]]:
        """For each of a sample's neighbours, its index and its weight."""
        positions = self.position(samples.astype(FLOAT64))
        positions = positions if self.cubic else xp.clip(positions, 0, self.length - 1)
        for tap in range(1 - self.radius, 1 + self.radius):
            neighbours = xp.floor(positions) + tap
            d = abs(positions - neighbours)
            weights = cubic_weights(tap, d) if self.cubic else 1 - d
            yield xp.clip(neighbours, 0, self.length - 1).astype(INT64), weights


@dataclass(frozen=True, kw_only=True)
class _Neighbours(Window):
    """What a range of samples is made of; or with `inverse`, the samples that a range of positions goes into."""

    sampling: Sampling

    def reach(self, start: int, stop: int, length: int) -> Bounds:
        sampling, radius = self.sampling, self.sampling.radius
        if self.inverse:
            low, last = math.floor(sampling.sample(start - radius)), math.ceil(sampling.sample(stop - 1 + radius))
        else:
            low, last = (math.floor(max(sampling.position(j), 0)) for j in (start, stop - 1))
            low, last = low + 1 - radius, last + radius
        return min(max(low, 0), length - 1), min(last + 1, length)


@dataclass(frozen=True)
class Resample(Op):
    """Gives `chunks` along `axis`. If it `skips_zeros`, a weight of zero leaves out even a NaN, as in gradients."""

    axis: int
    sampling: Sampling
    skips_zeros: bool
    chunks: tuple[int, ...]
    adjoint: bool = False
    positional = True

    def signature(self, x: Spec) -> Signature:
        labels, window = tuple(range(x.ndim)), _Neighbours(self.axis, inverse=self.adjoint, sampling=self.sampling)
        shape = replace_at(x.shape, self.axis, sum(self.chunks))
        inputs = (replace_at(labels, self.axis, window),)
        return Signature(inputs, labels, shape, x.dtype, chunks={self.axis: self.chunks})

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        result, (start, stop) = xp.zeros(place.shape, x.dtype), place.inputs[0][self.axis]
        along = (-1, *[1] * (x.ndim - self.axis - 1))
        for indices, weights in self.terms(xp, xp.arange(*place.output[self.axis])) if x.size else ():
            term = xp.take(x, xp.clip(indices, start, stop - 1) - start, self.axis)
            weights = weights.astype(x.dtype).reshape(along)
            result += (xp.where(weights != 0, term, 0) if self.skips_zeros else term) * weights
        return result

    def terms(self, xp: Any, own: Array) -> Iterator[tuple[Array, Array]]:
        """For each term of the results at `own`, its index in the input and its weight. An index may lie beyond."""
        sampling = self.sampling
        if not self.adjoint:
            yield from sampling.taps(xp, own)
            return
        first = xp.maximum(xp.floor(sampling.sample(own.astype(FLOAT64) - sampling.radius)), 0).astype(INT64)
        most = math.ceil(2 * sampling.radius * sampling.spacing[1] / sampling.spacing[0]) + 1
        step = max(1, _WEIGHTS_AT_ONCE // max(1, len(own)))
        for start in range(0, most, step):
            samples = first + xp.arange(start, min(start + step, most))[:, None]
            shares = (xp.where(indices == own, weights, 0) for indices, weights in sampling.taps(xp, samples))
            totals: Array = xp.where(samples < sampling.count, sum(shares), 0)
            yield from ((samples[k], totals[k]) for k in range(len(samples)))

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (apply(Resample(self.axis, self.sampling, True, x.spec.chunks[self.axis], not self.adjoint), grad),)
