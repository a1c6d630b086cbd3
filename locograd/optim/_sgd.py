"""Stochastic gradient descent."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._tensor.tensor import Tensor
from locograd.optim._optimizer import Optimizer, check_hints
from locograd.optim._rules import DescentRule, Rule


@dataclass(frozen=True)
class _SGDRule(DescentRule):
    """The update of SGD."""

    has_momentum: bool
    nesterov: bool

    @property
    def keeps_rows(self) -> bool:
        return not (self.decays or self.has_momentum)

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def update(self, parameter: Tensor, grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        *state, lr, decay, momentum, share = rest
        grad = self.gradient(parameter, grad, decay)
        if self.has_momentum:
            state = [momentum * state[0] + share * grad]
            grad = grad + momentum * state[0] if self.nesterov else state[0]
        return parameter - lr * grad, *state


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum, dampening, weight decay and Nesterov's variant.

    PyTorch's `foreach` and `fused` are accepted and ignored, and ``differentiable=True`` is refused.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        options = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, options | {"nesterov": nesterov, "maximize": maximize})

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ArgumentError("nesterov needs a momentum and no dampening")

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        decay, momentum = options["weight_decay"], options["momentum"]
        share = 1 - options["dampening"] if "momentum_buffer" in state else 1  # the first gradient is not dampened
        rule = _SGDRule(bool(decay), options["maximize"], bool(momentum), options["nesterov"])
        return rule, (options["lr"], decay, momentum, share)
