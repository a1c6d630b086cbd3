"""Adam for large embeddings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from locograd._functions.elementwise import sqrt
from locograd._tensor.tensor import Tensor
from locograd.optim._optimizer import Optimizer
from locograd.optim._rules import Rule


@dataclass(frozen=True)
class _SparseAdamRule(Rule):
    """Adam's update, of the rows that have a gradient."""

    maximize: bool
    is_lazy = True

    @property
    def state_names(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def update(self, parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        share1, share2, eps, rate = rest
        mean = mean + share1 * ((-grad if self.maximize else grad) - mean)
        square = square + share2 * (grad * grad - square)
        return parameter - rate * (mean / (sqrt(square) + eps)), mean, square


class SparseAdam(Optimizer):
    """`Adam` that updates only the rows which were looked up, for ``Embedding(sparse=True)``.

    Of a dense gradient, which PyTorch refuses, it updates the rows that are not all zeros.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        (beta1, beta2), step = options["betas"], state.get("step", 0) + 1
        rate = options["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        return _SparseAdamRule(options["maximize"]), (1 - beta1, 1 - beta2, options["eps"], rate)
