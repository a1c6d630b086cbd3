"""Adagrad, and its descendants that forget old gradients: RMSprop and Adadelta."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from locograd._functions.elementwise import maximum, sqrt
from locograd._tensor.tensor import Tensor
from locograd.optim._optimizer import Optimizer, check_fraction, check_hints
from locograd.optim._rules import DescentRule, Rule


@dataclass(frozen=True)
class _AdagradRule(DescentRule):
    """The update of Adagrad."""

    @property
    def keeps_rows(self) -> bool:
        return not self.decays

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("sum",)

    def update(self, parameter: Tensor, grad: Tensor, total: Tensor, *numbers: Tensor) -> Sequence[Tensor]:
        decay, eps, rate = numbers
        grad = self.gradient(parameter, grad, decay)
        total = total + grad * grad
        return parameter - rate * grad / (sqrt(total) + eps), total


class Adagrad(Optimizer):
    """Divides each element's gradient by the root of the sum of all its squares so far.

    PyTorch's `foreach` and `fused` are accepted and ignored, and ``differentiable=True`` is refused.
    """

    _never_negative = (*Optimizer._never_negative, "lr_decay", "initial_accumulator_value")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        options |= {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        super().__init__(params, options)

    def _initial_value(self, name: str, options: Mapping[str, Any]) -> float:
        return float(options["initial_accumulator_value"]) if name == "sum" else 0

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, rate = options["weight_decay"], options["lr"] / (1 + state.get("step", 0) * options["lr_decay"])
        return _AdagradRule(bool(decay), options["maximize"]), (decay, options["eps"], rate)


@dataclass(frozen=True)
class _RMSpropRule(DescentRule):
    """The update of RMSprop."""

    has_momentum: bool
    centered: bool

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("square_avg", *["momentum_buffer"] * self.has_momentum, *["grad_avg"] * self.centered)

    def update(self, parameter: Tensor, grad: Tensor, square: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        *state, decay, alpha, share, eps, momentum, lr = rest
        grad = self.gradient(parameter, grad, decay)
        variance = square = alpha * square + share * grad * grad
        if self.centered:
            mean = state[-1] = state[-1] + share * (grad - state[-1])
            variance = maximum(square - mean * mean, 0)  # under a steady gradient, rounding takes it below zero
        direction = grad / (sqrt(variance) + eps)
        if self.has_momentum:
            direction = state[0] = momentum * state[0] + direction
        return parameter - lr * direction, square, *state


class RMSprop(Optimizer):
    """Divides each element's gradient by the root of a moving average of its squares or, if `centered`, its variance.

    PyTorch's `foreach` and `capturable` are accepted and ignored, and ``differentiable=True`` is refused.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "centered": centered}
        super().__init__(params, options | {"weight_decay": weight_decay, "maximize": maximize})

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        check_fraction(options, "alpha")

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, alpha, momentum = options["weight_decay"], options["alpha"], options["momentum"]
        rule = _RMSpropRule(bool(decay), options["maximize"], bool(momentum), bool(options["centered"]))
        return rule, (decay, alpha, 1 - alpha, options["eps"], momentum, options["lr"])


@dataclass(frozen=True)
class _AdadeltaRule(DescentRule):
    """The update of Adadelta."""

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("square_avg", "acc_delta")

    def update(self, parameter: Tensor, grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        square, moved, decay, rho, share, eps, lr = rest
        grad = self.gradient(parameter, grad, decay)
        square = rho * square + share * grad * grad
        delta = sqrt(moved + eps) / sqrt(square + eps) * grad
        return parameter - lr * delta, square, rho * moved + share * delta * delta


class Adadelta(Optimizer):
    """`RMSprop` whose step is also scaled by the size of recent steps. It ignores the same options of PyTorch's."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        check_fraction(options, "rho")

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, rho = options["weight_decay"], options["rho"]
        return _AdadeltaRule(bool(decay), options["maximize"]), (decay, rho, 1 - rho, options["eps"], options["lr"])
