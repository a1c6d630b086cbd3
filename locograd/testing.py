"""Checks for your own ops and gradients. Each raises AssertionError, saying what differs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from locograd._base.dtypes import COMPLEXES, INEXACT, DType, double_of
from locograd._functions import isfinite, tensor, where
from locograd._functions.dispatch.labels import labelled_like
from locograd._tensor.compute import compute
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms import Op, grad

__all__ = ["check_grad", "check_op"]

_STEP = 1e-6
_RELATIVE_STEP = 1e-8  # for large inputs, in whose rounding a fixed step would drown


def check_grad(f: Callable[..., Tensor], *inputs: Any, rtol: float = 1e-5, atol: float = 1e-7, seed: int = 0) -> None:
    """Compare the gradient of `f` in each float or complex input with finite differences, in double precision.

    It takes a random weighting of the result and a random direction, chosen by `seed`, so it costs two calls of `f`
    an input. The slopes must agree within `rtol` and `atol`. Every call makes the same random draws.
    """
    random, tensors = np.random.default_rng(seed), list(map(labelled_like, inputs, _as_doubles(inputs)))
    floats = [i for i, x in enumerate(tensors) if x.dtype in INEXACT]
    if not floats:
        raise AssertionError("no input is of a floating-point type, so there is no gradient to check")
    first_draw = STREAM.position
    result = f(*tensors)
    weights = _normal(random, result.shape, result.dtype)

    def total(*arguments: Tensor) -> Tensor:
        STREAM.position = first_draw
        weighted: Tensor = f(*arguments) * weights
        return weighted.sum().real

    for i, gradient in zip(floats, grad(total, floats)(*tensors), strict=True):
        direction = _normal(random, gradient.shape, gradient.dtype)
        step = max(_STEP, _RELATIVE_STEP * _magnitude(Tensor(node_of(tensors[i]))))
        ahead, behind = (total(*tensors[:i], tensors[i] + h * direction, *tensors[i + 1 :]) for h in (step, -step))
        found, expected = compute((gradient * direction.conj()).sum().real, (ahead - behind) / (2 * step))
        if not abs(found - expected) <= atol + rtol * abs(expected):
            raise AssertionError(f"the gradient in input {i} gives a slope of {found}, finite differences {expected}")


def check_op(op: Op, *inputs: Any, rtol: float = 1e-5, atol: float = 1e-7, seed: int = 0) -> None:
    """Check that `op` gives one result however its inputs are chunked, and `check_grad` its `backward`, if any."""
    random, tensors = np.random.default_rng(seed), [x.rechunk(-1) for x in _as_doubles(inputs)]
    expected = op(*tensors).compute()
    for attempt in range(5):
        split = [x.rechunk(tuple(_random_sizes(random, length) for length in x.shape)) for x in tensors]
        message = (
            f"{type(op).__name__} gives another result for chunks {[x.chunks for x in split]}; check its signature"
        )
        np.testing.assert_allclose(op(*split).compute(), expected, rtol, atol, err_msg=message)
        if hasattr(op, "backward") and attempt < 2:
            check_grad(op, *(split if attempt else tensors), rtol=rtol, atol=atol, seed=seed)


def _magnitude(x: Tensor) -> float:
    return float(where(isfinite(x), abs(x), 0).max()) if x.size else 0


def _as_doubles(inputs: Sequence[Any]) -> list[Tensor]:
    return [tensor(x, double_of(dtype) if (dtype := node_of(x).dtype) in INEXACT else None).detach() for x in inputs]


def _normal(random: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Any:
    values = random.standard_normal(shape)
    return values + 1j * random.standard_normal(shape) if dtype in COMPLEXES else values


def _random_sizes(random: np.random.Generator, length: int) -> tuple[int, ...]:
    return tuple(np.diff([0, *sorted(random.integers(0, length + 1, 2)), length]).tolist())
