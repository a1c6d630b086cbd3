"""Variants of Adam with a formula of their own: Adamax, NAdam and Yogi."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from locograd._base.dtypes import real_dtype
from locograd._functions.elementwise import maximum, sign, sqrt
from locograd._graph import Spec
from locograd._tensor.tensor import Tensor
from locograd.optim._optimizer import Optimizer, check_hints, wide_spec
from locograd.optim._rules import DescentRule, Rule


@dataclass(frozen=True)
class _AdamaxRule(DescentRule):
    """The update of Adamax."""

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_inf")

    def update(self, parameter: Tensor, grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        mean, peak, decay, share1, beta2, eps, rate = rest
        grad = self.gradient(parameter, grad, decay)
        mean = mean + share1 * (grad - mean)
        peak = maximum(beta2 * peak, abs(grad) + eps)
        return parameter - rate * mean / peak, mean, peak


class Adamax(Optimizer):
    """`Adam` that divides by a decaying maximum of each gradient's size. It ignores the same options of PyTorch's."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"maximize": maximize})

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, (beta1, beta2), step = options["weight_decay"], options["betas"], state.get("step", 0) + 1
        rate = options["lr"] / (1 - beta1**step)
        return _AdamaxRule(bool(decay), options["maximize"]), (decay, 1 - beta1, beta2, options["eps"], rate)


@dataclass(frozen=True)
class _NAdamRule(DescentRule):
    """The update of NAdam."""

    def state_specs(self, wide: Spec) -> dict[str, Spec]:
        scalar = Spec.of((), real_dtype(wide.dtype), None, wide.locales)
        return {"mu_product": scalar, "exp_avg": wide, "exp_avg_sq": wide}

    def update(self, parameter: Tensor, grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        product, mean, square, decay, shrink, share1, beta2, share2, correction, eps, mu, next_mu, lr = rest
        grad = self.gradient(parameter, grad, decay)
        product = product * mu
        mean = mean + share1 * (grad - mean)
        square = beta2 * square + share2 * grad * grad
        ahead = (1 - mu) / (1 - product) * grad + next_mu / (1 - product * next_mu) * mean
        return shrink * parameter - lr * ahead / (sqrt(square) * correction + eps), product, mean, square


class NAdam(Optimizer):
    """`Adam` with Nesterov momentum, which rises at a pace set by `momentum_decay`. It ignores the same options."""

    _never_negative = (*Optimizer._never_negative, "momentum_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "momentum_decay": momentum_decay}
        super().__init__(params, options | {"decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize})

    def _initial_value(self, name: str, options: Mapping[str, Any]) -> float:
        return 1 if name == "mu_product" else 0

    def _state_specs(self, options: Mapping[str, Any], parameter: Tensor) -> dict[str, Spec]:
        return self._rule(options, {})[0].state_specs(wide_spec(parameter))

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        lr, (beta1, beta2), step = options["lr"], options["betas"], state.get("step", 0) + 1
        decay, decoupled = options["weight_decay"], options["decoupled_weight_decay"]
        shrink, correction = 1 - lr * decay if decoupled else 1, (1 - beta2**step) ** -0.5
        mus = (beta1 * (1 - 0.96 ** (t * options["momentum_decay"]) / 2) for t in (step, step + 1))
        rule = _NAdamRule(bool(decay) and not decoupled, options["maximize"])
        return rule, (decay, shrink, 1 - beta1, beta2, 1 - beta2, correction, options["eps"], *mus, lr)


@dataclass(frozen=True)
class _YogiRule(DescentRule):
    """The update of Yogi."""

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def update(self, parameter: Tensor, grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        mean, square, decay, share1, share2, correction, eps, rate = rest
        grad = self.gradient(parameter, grad, decay)
        mean = mean + share1 * (grad - mean)
        latest = grad * grad
        square = square - share2 * sign(square - latest) * latest
        return parameter - rate * mean / (sqrt(square) * correction + eps), mean, square


class Yogi(Optimizer):
    """`Adam` whose second moment moves by ``(1 - beta2) * grad**2`` toward ``grad**2``.

    So small gradients do not make it forget large ones quickly. Not in PyTorch.

    Parameters
    ----------
    params, lr, betas, eps, weight_decay, maximize
        As for `Adam`.
    initial_accumulator : float
        The second moment before the first step.
    bias_correction : bool
        Whether both moments are corrected for their start, as Adam's are.
    """

    _never_negative = (*Optimizer._never_negative, "initial_accumulator")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-3,
        initial_accumulator: float = 1e-6,
        weight_decay: float = 0,
        *,
        bias_correction: bool = True,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "initial_accumulator": initial_accumulator}
        options |= {"weight_decay": weight_decay, "bias_correction": bias_correction, "maximize": maximize}
        super().__init__(params, options)

    def _initial_value(self, name: str, options: Mapping[str, Any]) -> float:
        return float(options["initial_accumulator"]) if name == "exp_avg_sq" else 0

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, (beta1, beta2), step = options["weight_decay"], options["betas"], state.get("step", 0) + 1
        first, second = (1 - beta1**step, 1 - beta2**step) if options["bias_correction"] else (1, 1)
        numbers = (decay, 1 - beta1, 1 - beta2, second**-0.5, options["eps"], options["lr"] / first)
        return _YogiRule(bool(decay), options["maximize"]), numbers
