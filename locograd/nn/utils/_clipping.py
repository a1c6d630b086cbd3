"""Gradient clipping, like that of `torch.nn.utils`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from locograd._autodiff.deferred import defer
from locograd._base.dtypes import COMPLEXES, FLOAT32, DType, accumulator, real_dtype
from locograd._base.errors import ArgumentError, GradientError, UnsupportedTypeError
from locograd._functions.creation import zeros
from locograd._functions.elementwise import clip, maximum, minimum, sqrt
from locograd._graph import Node, Spec
from locograd._ops.math.elementwise import cast, multiply
from locograd._ops.sources import literal
from locograd._tensor.evaluation import passes_behind
from locograd._tensor.tensor import Tensor


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their norm, over all parameters and chunks together, is at most `max_norm`.

    Nothing is computed until the optimizer's step, unless `error_if_nonfinite` asks for the norm at once.

    Returns
    -------
    Tensor
        The norm before clipping. Like the loss, it is computed with the step and is free to read after it.
    """
    order = float(norm_type)
    if not max_norm >= 0 or not order > 0:
        raise ArgumentError(f"clip_grad_norm_: max_norm {max_norm} must not be negative, nor norm_type {order} zero")
    gradients = _gradients(parameters)
    if not gradients:
        return zeros((), FLOAT32)
    nodes = [gradient._node for gradient in gradients]
    dtype = max((accumulator(real_dtype(node.dtype)) for node in nodes), key=lambda dtype: dtype.itemsize)
    (norm,) = defer(_GradientNorm(order, dtype), nodes, [Spec.of((), dtype)])
    for backward_pass in passes_behind(nodes)[-1:]:
        backward_pass.attach(norm)
    if error_if_nonfinite and not math.isfinite(value := Tensor(norm).item()):
        raise GradientError(f"clip_grad_norm_: the gradients' norm is {value}, so they cannot be clipped")
    scaled = defer(_clipped, [norm, literal(max_norm, dtype), *nodes], [node.spec for node in nodes])
    for gradient, node in zip(gradients, scaled, strict=True):
        gradient._node = node
    return Tensor(norm)


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp each element of the gradients to ``[-clip_value, clip_value]``."""
    if not clip_value >= 0:
        raise ArgumentError(f"clip_grad_value_: clip_value must not be negative, but is {clip_value}")
    gradients = _gradients(parameters)
    if any(gradient.dtype in COMPLEXES for gradient in gradients):
        raise UnsupportedTypeError("clip_grad_value_: complex gradients have no order; use clip_grad_norm_")
    for gradient in gradients:
        gradient.copy_(clip(gradient, -float(clip_value), float(clip_value)))


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """A shared parameter counts once."""
    distinct = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    return [parameter.grad for parameter in distinct if parameter.grad is not None and parameter.size]


@dataclass(frozen=True)
class _GradientNorm:
    """Records the norm of several gradients together. It is a dataclass so that equal ones share a cached plan."""

    order: float
    dtype: DType
    shown_as: ClassVar[str] = "gradient norm"

    def __call__(self, *nodes: Node) -> list[Node]:
        parts = [(abs(x) if x.dtype in COMPLEXES else x).astype(self.dtype) for x in map(Tensor, nodes)]
        if self.order == math.inf:
            return [reduce(maximum, (abs(part).max() for part in parts))._node]
        powers = (part * part if self.order == 2 else abs(part) ** self.order for part in parts)
        total = reduce(Tensor.__add__, (power.sum() for power in powers))
        return [(sqrt(total) if self.order == 2 else total ** (1 / self.order))._node]


def _clipped(*inputs: Node) -> list[Node]:
    norm, limit, *gradients = inputs
    factor = minimum(Tensor(limit) / (Tensor(norm) + 1e-6), 1)._node
    return [cast(multiply(node, cast(factor, accumulator(node.dtype))), node.dtype) for node in gradients]
