"""Adam, AdamW and RAdam."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from locograd._functions.elementwise import maximum, sqrt
from locograd._tensor.tensor import Tensor
from locograd.optim._optimizer import Optimizer, check_hints
from locograd.optim._rules import DescentRule, Rule


@dataclass(frozen=True)
class _AdamRule(DescentRule):
    """The update of Adam, AdamW and RAdam, which differ only in the numbers that they give it."""

    amsgrad: bool

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    def update(self, parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        *peak, decay, shrink, share1, beta2, share2, correction, eps, rate = rest
        grad = self.gradient(parameter, grad, decay)
        mean = mean + share1 * (grad - mean)
        square = beta2 * square + share2 * grad * grad
        peak = [maximum(peak[0], square)] if self.amsgrad else []
        scale = sqrt(peak[0] if peak else square) * correction + eps
        return shrink * parameter - rate * mean / scale, mean, square, *peak


def _adam_rule(options: Mapping[str, Any], amsgrad: bool) -> tuple[Rule, tuple[float, ...]]:
    """The rule, and those of its numbers that do not depend on the step."""
    decay, decoupled, (beta1, beta2) = options["weight_decay"], options["decoupled_weight_decay"], options["betas"]
    shrink = 1 - options["lr"] * decay if decoupled else 1
    rule = _AdamRule(bool(decay) and not decoupled, options["maximize"], amsgrad)
    return rule, (decay, shrink, 1 - beta1, beta2, 1 - beta2)


class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient, unless `decoupled_weight_decay` makes it AdamW's.

    PyTorch's `foreach`, `fused` and `capturable` are accepted and ignored, and ``differentiable=True`` is refused.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, options | {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        lr, (beta1, beta2), step = options["lr"], options["betas"], state.get("step", 0) + 1
        rule, common = _adam_rule(options, options["amsgrad"])
        correction, rate = (1 - beta2**step) ** -0.5, lr / (1 - beta1**step)
        return rule, (*common, correction, options["eps"], rate)


class AdamW(Adam):
    """`Adam` with decoupled weight decay, which shrinks the parameters directly. It ignores the same options."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)


class RAdam(Optimizer):
    """Rectified `Adam`, which damps its early steps, so needs no warm-up. It ignores the same options of PyTorch's."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        lr, (beta1, beta2), step = options["lr"], options["betas"], state.get("step", 0) + 1
        rule, common = _adam_rule(options, amsgrad=False)
        rate, limit = lr / (1 - beta1**step), 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)  # of the equivalent simple moving average
        if length <= 5:
            return rule, (*common, 0, 1, rate)  # plain momentum, by the same formula and so the same plan
        rectifier = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        return rule, (*common, 1, options["eps"], rate * (rectifier * (1 - beta2**step)) ** 0.5)
