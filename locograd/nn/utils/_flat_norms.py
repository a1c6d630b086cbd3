"""PyTorch's older weight and spectral normalisation, whose tensors belong to the module itself, as ``weight_g``."""

from dataclasses import dataclass
from typing import Any, TypeVar

from locograd._base.errors import ArgumentError
from locograd._tensor.tensor import Tensor
from locograd.nn._module import Module
from locograd.nn.utils._computed import Formula, add_formula, formula_of, parameter_like, parameter_of, remove_formula
from locograd.nn.utils._norms import PowerIteration, norms, with_norms

_Module = TypeVar("_Module", bound=Module)


@dataclass
class _WeightNorm(Formula):
    dim: int

    def value(self, module: Module, name: str, is_called: bool) -> Tensor:
        return with_norms(getattr(module, f"{name}_v"), getattr(module, f"{name}_g"), self.dim)


@dataclass
class _SpectralNorm(Formula):
    iteration: PowerIteration

    def value(self, module: Module, name: str, is_called: bool) -> Tensor:
        weight, u, v = (getattr(module, f"{name}_{suffix}") for suffix in ("orig", "u", "v"))
        if is_called and module.training:
            self.iteration.advance(weight, u, v, self.iteration.count, u_first=False)
        return self.iteration.normalised(weight, u, v)


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """`parametrizations.weight_norm`, with the parameters ``weight_g`` and ``weight_v``."""
    weight, formula = parameter_of("weight_norm", module, name), _WeightNorm(-1 if dim is None else dim)
    parts = {"g": norms(weight, formula.dim), "v": weight}
    add_formula(module, name, formula)
    for suffix, value in parts.items():
        module.register_parameter(f"{name}_{suffix}", parameter_like(value, weight))
    return module


def spectral_norm(
    module: _Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> _Module:
    """`parametrizations.spectral_norm`, with the parameter ``weight_orig`` and buffers ``weight_u`` and ``weight_v``.

    The buffers start at random, and only a call of the module in training mode updates them.
    """
    weight = parameter_of("spectral_norm", module, name)
    iteration = PowerIteration(module, weight, n_power_iterations, eps, dim)
    add_formula(module, name, _SpectralNorm(iteration))
    module.register_parameter(f"{name}_orig", weight)
    for suffix, vector in zip("uv", iteration.first_vectors(weight), strict=True):
        module.register_buffer(f"{name}_{suffix}", vector)
    return module


def remove_weight_norm(module: _Module, name: str = "weight") -> _Module:
    """Undo `weight_norm`: the present weight becomes a plain parameter."""
    return _remove("weight_norm", _WeightNorm, module, name, ("v", "g"))


def remove_spectral_norm(module: _Module, name: str = "weight") -> _Module:
    """Undo `spectral_norm`: the present, normalised weight becomes a plain parameter."""
    return _remove("spectral_norm", _SpectralNorm, module, name, ("orig", "u", "v"))


def _remove(function: str, kind: type[Any], module: _Module, name: str, suffixes: tuple[str, ...]) -> _Module:
    if not isinstance(formula_of(module, name), kind):
        raise ArgumentError(
            f"{name} of this {type(module).__name__} has no nn.utils.{function}; for that of parametrizations, use "
            "parametrize.remove_parametrizations"
        )
    remove_formula(module, name, parameter_like(getattr(module, name), getattr(module, f"{name}_{suffixes[0]}")))
    for suffix in suffixes:
        delattr(module, f"{name}_{suffix}")
    return module
