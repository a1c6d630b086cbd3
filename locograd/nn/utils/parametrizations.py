"""Weight and spectral normalisation, like `torch.nn.utils.parametrizations`."""

from typing import TypeVar

from locograd._base.errors import ArgumentError
from locograd._tensor.tensor import Tensor
from locograd.nn._module import Module
from locograd.nn.utils._norms import PowerIteration, norms, with_norms
from locograd.nn.utils.parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

_Module = TypeVar("_Module", bound=Module)
_FIRST_ITERATIONS = 15


class _WeightNorm(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_norms(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norms(weight, self.dim), weight


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, iteration: PowerIteration) -> None:
        self._iteration = iteration
        if weight.ndim > 1:
            u, v = iteration.first_vectors(weight)
            iteration.advance(weight, u, v, _FIRST_ITERATIONS, u_first=True)
            self.register_buffer("_u", u)
            self.register_buffer("_v", v)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._iteration.unit(weight)
        if self.training:
            self._iteration.advance(weight, self._u, self._v, self._iteration.count, u_first=True)
        return self._iteration.normalised(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Train a weight as ``g * v / norm(v)``, with a norm for each index along `dim`, or for None just one.

    `g` and `v` are ``original0`` and ``original1`` of ``module.parametrizations[name]``.

    Examples
    --------
    >>> list(lg.nn.utils.parametrizations.weight_norm(lg.nn.Linear(2, 3)).state_dict())
    ['bias', 'parametrizations.weight.original0', 'parametrizations.weight.original1']
    """
    return register_parametrization(module, name, _WeightNorm(-1 if dim is None else dim), unsafe=True)


def spectral_norm(
    module: _Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> _Module:
    """Divide a weight by its largest singular value, which a power iteration estimates.

    The weight counts as a matrix with a row for each index along `dim`: by default 0, or 1 for a transposed
    convolution. In training mode, each use of it takes `n_power_iterations` steps, which update two buffers.
    """
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ArgumentError(f"spectral_norm: this {type(module).__name__} has no parameter {name!r}")
    iteration = PowerIteration(module, weight, n_power_iterations, eps, dim)
    return register_parametrization(module, name, _SpectralNorm(weight, iteration), unsafe=True)
