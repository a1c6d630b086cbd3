"""Shampoo, which preconditions a gradient along each of its axes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._functions.elementwise import isfinite, maximum, sqrt, where
from locograd._functions.manipulation import moveaxis
from locograd._functions.products import tensordot
from locograd._graph import Spec
from locograd._ops.movement.shape import along_axis
from locograd._tensor.tensor import Tensor
from locograd.linalg import eigh
from locograd.optim._optimizer import Optimizer, wide_spec
from locograd.optim._rules import DescentRule, Rule


@dataclass(frozen=True)
class _ShampooRule(DescentRule):
    """The update of Shampoo."""

    has_momentum: bool
    max_dim: int
    computes_roots: bool

    def state_specs(self, wide: Spec) -> dict[str, Spec]:
        specs = {"momentum_buffer": wide} if self.has_momentum else {}
        for axis, length in enumerate(wide.shape):
            if length > self.max_dim:
                specs[f"diagonal_{axis}"] = Spec.of((length,), wide.dtype, (wide.chunks[axis],), wide.locales)
            else:
                square = Spec.of((length, length), wide.dtype, None, wide.locales)
                specs |= {f"preconditioner_{axis}": square, f"inverse_root_{axis}": square}
        return specs if wide.ndim else specs | {"diagonal_0": wide}

    def update(self, parameter: Tensor, grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        *state, decay, share, eps, lr = rest
        old, new = iter(state), []
        direction = grad = self.gradient(parameter, grad, decay)
        if self.has_momentum:
            mean = next(old)
            new.append(direction := mean + share * (grad - mean))
        if not grad.ndim:
            new.append(total := next(old) + grad * grad)
            direction = direction / sqrt(total + eps)
        for axis, length in enumerate(grad.shape):
            others, power = tuple(other for other in range(grad.ndim) if other != axis), -0.5 / grad.ndim
            if length > self.max_dim:
                new.append(total := next(old) + (grad * grad).sum(others))
                direction = direction * Tensor(along_axis(((total + eps) ** power)._node, axis, grad.ndim))
            else:
                total, root = next(old) + tensordot(grad, grad, (others, others)), next(old)
                root = _matrix_power(total, eps, power) if self.computes_roots else root
                new += total, root
                blocks = root.rechunk((parameter.chunks[axis],) * 2)  # so that the product has the parameter's chunks
                direction = moveaxis(tensordot(direction, blocks, ((axis,), (0,))), -1, axis)
        return parameter - lr * direction, *new


def _matrix_power(gram: Tensor, eps: Tensor, power: float) -> Tensor:
    """``gram + eps * I`` to a negative `power`. NaN if `gram` is not finite, as in a step that loss scaling skips."""
    is_finite = isfinite(gram).all()
    values, vectors = eigh(where(is_finite, gram, 0))
    # Eigenvalues below the rounding error of the largest are noise, which a negative power would magnify.
    values = maximum(values, float(np.finfo(gram.dtype).eps) * values[-1:]) + eps
    return where(is_finite, (vectors * values**power) @ vectors.T, np.nan)


class Shampoo(Optimizer):
    """Full-matrix Adagrad, approximated by one small matrix for each axis. Not in PyTorch.

    For a matrix with gradient ``G``, it sums ``G @ G.T`` in ``L`` and ``G.T @ G`` in ``R``, and steps along
    ``L**(-1/4) @ G @ R**(-1/4)``. With ``k`` axes, the power is ``-1 / (2 * k)``.

    Parameters
    ----------
    params, lr, weight_decay, maximize
        As for `SGD`.
    momentum : float
        The decay of a moving average of the gradient, which takes the place of ``G`` in the step but not in the sums.
    eps : float
        Added to the diagonal of each sum.
    update_freq : int
        The roots are computed in each of the first `update_freq` steps, and then once in so many.
    max_preconditioner_dim : int
        A longer axis keeps only the diagonal of its sum, which is chunked like that axis.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.1,
        momentum: float = 0,
        weight_decay: float = 0,
        eps: float = 1e-4,
        update_freq: int = 1,
        *,
        max_preconditioner_dim: int = 1024,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "eps": eps, "update_freq": update_freq}
        super().__init__(params, options | {"max_preconditioner_dim": max_preconditioner_dim, "maximize": maximize})

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        if not options["momentum"] < 1:
            raise ArgumentError(f"momentum lies in [0, 1), which {options['momentum']} does not")
        if not options["eps"]:
            raise ArgumentError("Shampoo needs a positive eps: without it, its first preconditioners have no inverse")
        for name, least in (("update_freq", 1), ("max_preconditioner_dim", 0)):
            if not hasattr(options[name], "__index__") or options[name] < least:
                raise ArgumentError(f"{name} is an integer of at least {least}, which {options[name]!r} is not")
        for parameter in options["params"]:
            if parameter.dtype.kind == "c":
                raise UnsupportedTypeError(f"Shampoo trains real tensors, not {parameter.dtype}; give that one to Adam")

    def _state_specs(self, options: Mapping[str, Any], parameter: Tensor) -> dict[str, Spec]:
        return self._rule(options, {})[0].state_specs(wide_spec(parameter))

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, momentum, step = options["weight_decay"], options["momentum"], state.get("step", 0) + 1
        # An early root knows few directions, and would magnify a gradient in any other by a power of 1 / eps.
        is_due = bool(step < options["update_freq"] or not step % options["update_freq"])
        longest = int(options["max_preconditioner_dim"])
        rule = _ShampooRule(bool(decay), options["maximize"], bool(momentum), longest, is_due)
        return rule, (decay, 1 - momentum, options["eps"], options["lr"])
