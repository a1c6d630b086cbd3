"""Draws by rejection. Each element has a stream of its own, so its retries do not depend on its chunk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64, INT64
from locograd._graph import Node, Op, Signature, Spec
from locograd._ops.math.elementwise import broadcast_axes, mul_no_nan
from locograd._ops.math.incomplete_gamma import log_quantile_slope
from locograd._ops.summation import batches

Proposal: TypeAlias = Callable[..., tuple[Array, Array]]  # gives candidates, and which of them are rejected

_SMALL_MEAN = 10  # below this, counts are found by inversion; Hörmann's hat functions need at least as much
_LARGEST_SMALL_COUNT = 100  # less likely than 1e-60 at such a mean
_STIRLING_ERRORS = [0.0, *(math.lgamma(k + 1) - k * math.log(k) + k - math.log(math.tau * k) / 2 for k in range(1, 32))]


def _uniform(seeds: Array, number: int) -> Array:
    """That number of each seed's SplitMix64 stream, strictly between 0 and 1."""
    bits = seeds + np.uint64((number + 1) * 0x9E3779B97F4A7C15 % (1 << 64))
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return (((bits ^ (bits >> 31)) >> 12).astype(FLOAT64) + 0.5) * 2.0**-52


def _until_accepted(xp: Namespace, propose: Proposal, uniforms: int, seeds: Array, *parameters: Array) -> Array:
    """The first number of each stream is left to the caller. No NaN is rejected, or this would never end."""
    result, pending, used = xp.empty(seeds.shape, FLOAT64), xp.arange(len(seeds)), 1
    while len(pending):
        result[pending], is_rejected = propose(xp, *(_uniform(seeds, used + i) for i in range(uniforms)), *parameters)
        again, used = xp.flatnonzero(is_rejected), used + uniforms
        pending, seeds, parameters = pending[again], seeds[again], tuple(each[again] for each in parameters)
    return result


def _propose_gamma(xp: Namespace, radius: Array, angle: Array, height: Array, shape: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang's cube of a normal value, for a `shape` of at least one. It gives the logarithm."""
    normal, centre = xp.sqrt(-2 * xp.log(radius)) * xp.cos(math.tau * angle), shape - 1 / 3
    step = normal / xp.sqrt(9 * centre)
    log_cube = 3 * xp.log1p(step)
    is_above = xp.log(height) >= normal * normal / 2 + centre * (log_cube - xp.expm1(log_cube))
    return xp.log(centre) + log_cube, (step <= -1) | is_above


def _log_gamma(xp: Namespace, seeds: Array, shape: Array) -> Array:
    is_small = shape < 1
    larger = _until_accepted(xp, _propose_gamma, 3, seeds, shape + is_small)
    return xp.where(is_small, larger + xp.log(_uniform(seeds, 0)) / abs(shape), larger)


def _log_poisson(xp: Namespace, k: Array, mean: Array) -> Array:
    """The logarithm of the probability of `k`, in a form whose large terms do not cancel."""
    tabled = xp.asarray(np.array(_STIRLING_ERRORS))[xp.clip(k, 0, len(_STIRLING_ERRORS) - 1).astype(INT64)]
    error = xp.where(k < len(_STIRLING_ERRORS), tabled, (1 / 12 - (1 / 360 - 1 / 1260 / (k * k)) / (k * k)) / k)
    deviance = k * xp.log1p((k - mean) / mean) - (k - mean)
    return xp.where(k == 0, -mean, -deviance - error - xp.log(math.tau * k) / 2)


def _under_hat(xp: Namespace, u: Array, tail: Array, width: Array, centre: Array) -> tuple[Array, Array]:
    """A count from the hat function of Hörmann's transformed rejection, and the inverse of the hat's height there."""
    edge = 0.5 - abs(u - 0.5)
    return xp.floor((2 * tail / edge + width) * (u - 0.5) + centre), tail / (edge * edge) + width


def _propose_poisson(xp: Namespace, u: Array, height: Array, mean: Array) -> tuple[Array, Array]:
    width = 0.931 + 2.53 * xp.sqrt(mean)
    k, stretch = _under_hat(xp, u, 0.02483 * width - 0.059, width, mean + 0.43)
    level = xp.log(height * (1.1239 + 1.1328 / (width - 3.4)) / stretch)
    return k, (k < 0) | (level > _log_poisson(xp, k, mean))


def _propose_binomial(xp: Namespace, u: Array, height: Array, n: Array, p: Array) -> tuple[Array, Array]:
    def log_weight(k: Array) -> Array:
        return _log_poisson(xp, k, n * p) + _log_poisson(xp, n - k, n * (1 - p))

    deviation = xp.sqrt(n * p * (1 - p))
    width = 1.15 + 2.53 * deviation
    k, stretch = _under_hat(xp, u, 0.0248 * width - 0.0873 + 0.01 * p, width, n * p + 0.5)
    level = xp.log(height * (2.83 + 5.1 / width) * deviation / stretch)
    return k, (k < 0) | (k > n) | (level > log_weight(k) - log_weight(xp.floor((n + 1) * p)))


def _by_inversion(xp: Namespace, u: Array, mass: Array, first: Array, decline: Array) -> Array:
    """For probabilities that start at `mass`, with ``(k + 1) P(k + 1) = (first - decline * k) P(k)``."""
    counts = xp.zeros(u.shape, FLOAT64)
    for k in range(_LARGEST_SMALL_COUNT):
        u, mass = u - mass, mass * (first - decline * k) / (k + 1)
        if not (goes_on := (u > 0) & (mass > 0)).any():
            break
        counts += goes_on
    return counts


def _poisson(xp: Namespace, seeds: Array, mean: Array) -> Array:
    result, small = xp.empty(seeds.shape, FLOAT64), mean < _SMALL_MEAN
    result[~small] = _until_accepted(xp, _propose_poisson, 2, seeds[~small], mean[~small])
    result[small] = _by_inversion(xp, _uniform(seeds[small], 0), xp.exp(-mean[small]), mean[small], 0)
    return result


def _binomial(xp: Namespace, seeds: Array, n: Array, p: Array) -> Array:
    rare = xp.minimum(p, 1 - p)
    result, small = xp.empty(seeds.shape, FLOAT64), n * rare < _SMALL_MEAN
    result[~small] = _until_accepted(xp, _propose_binomial, 2, seeds[~small], n[~small], rare[~small])
    none, odds = xp.exp(n[small] * xp.log1p(-rare[small])), rare[small] / (1 - rare[small])
    result[small] = _by_inversion(xp, _uniform(seeds[small], 0), none, n[small] * odds, odds)
    return xp.where(p > 0.5, n - result, result)


_SAMPLERS: dict[str, Any] = {"log_gamma": _log_gamma, "poisson": _poisson, "binomial": _binomial}


@dataclass(frozen=True)
class Variate(Op):
    """A count, or the logarithm of a standard gamma value, from 64 random bits and parameters in float64."""

    distribution: str
    elementwise = waits = real_only = True

    @property
    def name(self) -> str:
        return self.distribution

    def signature(self, *operands: Spec) -> Signature:
        shape, labels = broadcast_axes(self.name, [operand.shape for operand in operands])
        return Signature(labels, tuple(range(len(shape))), shape, FLOAT64 if self.name == "log_gamma" else INT64)

    def forward(self, xp: Namespace, *operands: Array) -> Array:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        flat = [xp.broadcast_to(operand, shape).reshape(-1) for operand in operands]
        result = xp.empty((math.prod(shape),), FLOAT64 if self.name == "log_gamma" else INT64)
        for some in batches(len(result), 1):
            result[some] = _SAMPLERS[self.distribution](xp, *(each[some] for each in flat))
        return result.reshape(shape)

    def backward(self, grad: Node, out: Node, seeds: Node, shape: Node) -> Sequence[Node | None]:
        """Implicit reparameterisation: as the shape changes, a value keeps its quantile."""
        return None, mul_no_nan(grad, log_quantile_slope(shape, out))
