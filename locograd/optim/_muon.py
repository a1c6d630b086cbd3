"""Muon, and its usual pairing with AdamW."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from locograd import nn
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.elementwise import maximum, sqrt
from locograd._tensor.tensor import Tensor
from locograd.optim._adam import AdamW
from locograd.optim._composite import Composite
from locograd.optim._optimizer import Optimizer
from locograd.optim._rules import Rule

_NOT_HIDDEN = ("bias", "emb", "pos")  # in a matrix's own name
_HEADS = ("head", "lm_head", "classifier")


@dataclass(frozen=True)
class _MuonRule(Rule):
    """The update of Muon."""

    ns_steps: int

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def update(self, parameter: Tensor, grad: Tensor, mean: Tensor, *numbers: Tensor) -> Sequence[Tensor]:
        momentum, share, eps, shrink, rate = numbers
        mean = momentum * mean + share * grad
        x = share * grad + momentum * mean
        x = x / maximum(sqrt((x * x).sum()), eps)
        is_tall = x.shape[0] > x.shape[1]
        for _ in range(self.ns_steps):
            # The Gram matrix of the shorter side. It is symmetric, so a tall matrix need not be transposed.
            gram = x.T @ x if is_tall else x @ x.T
            polynomial = -4.7750 * gram + 2.0315 * (gram @ gram)
            x = 3.4445 * x + (x @ polynomial if is_tall else polynomial @ x)
        return shrink * parameter - rate * 0.2 * math.sqrt(max(x.shape)) * x, mean


class Muon(Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal, by `ns_steps` Newton-Schulz iterations.

    It trains matrices only; `muon_adamw` gives the rest of a model to `AdamW`. The update is scaled by
    ``0.2 * sqrt(max(rows, columns))``, to about the size of AdamW's. That is PyTorch's `Muon` with
    ``adjust_lr_fn="match_rms_adamw"``, except that it iterates in the state's dtype and not in bfloat16.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        *,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        eps: float = 1e-7,
        ns_steps: int = 5,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, options)

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        if not options["momentum"] < 1:
            raise ArgumentError(f"momentum lies in [0, 1), which {options['momentum']} does not")
        if not hasattr(options["ns_steps"], "__index__") or options["ns_steps"] < 0:
            raise ArgumentError(f"ns_steps is a count, which {options['ns_steps']!r} is not")
        for parameter in options["params"]:
            if parameter.dtype.kind == "c":
                raise UnsupportedTypeError(f"Muon trains real matrices, not {parameter.dtype}; give that one to AdamW")
            if parameter.ndim != 2:
                raise ShapeError(f"Muon trains matrices, not a tensor of shape {parameter.shape}; use optim.muon_adamw")

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        lr, momentum = options["lr"], options["momentum"]
        numbers = (momentum, 1 - momentum, options["eps"], 1 - lr * options["weight_decay"], lr)
        return _MuonRule(int(options["ns_steps"])), numbers


class MuonAdamW(Composite):
    """What `muon_adamw` returns: a `Composite` whose `split` lists the names of each optimizer's parameters."""

    split: dict[str, list[str]]

    def __repr__(self) -> str:
        return "\n".join(
            repr(optimizer) + "".join(f"\n  {name}" for name in self.split[type(optimizer).__name__])
            for optimizer in self.optimizers
        )


def muon_adamw(
    model: nn.Module,
    *,
    lr: float = 0.02,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    ns_steps: int = 5,
    adamw_lr: float = 3e-4,
    adamw_betas: tuple[float, float] = (0.9, 0.95),
    adamw_weight_decay: float = 0.01,
    muon: str | Iterable[str] = (),
    adamw: str | Iterable[str] = (),
) -> MuonAdamW:
    """`Muon` for a model's hidden weight matrices; `AdamW` for embeddings, the output head, biases and the rest.

    The head is a module named ``head``, ``lm_head`` or ``classifier``; failing that, the last `Linear` that is
    a child of the model, directly or through a `Sequential`. Print the result to see the split.

    Parameters
    ----------
    model : nn.Module
    lr, momentum, weight_decay, ns_steps
        Muon's options.
    adamw_lr, adamw_betas, adamw_weight_decay
        AdamW's.
    muon, adamw : str or list of str
        Names or globs of parameters to give to that optimizer regardless.

    Examples
    --------
    >>> model = lg.nn.Sequential(lg.nn.Linear(4, 8), lg.nn.ReLU(), lg.nn.Linear(8, 2))
    >>> lg.optim.muon_adamw(model).split
    {'Muon': ['0.weight'], 'AdamW': ['0.bias', '2.weight', '2.bias']}
    """
    if not isinstance(model, nn.Module):
        raise UnsupportedTypeError(f"muon_adamw takes the model itself, not a {type(model).__name__}")
    named = dict(model.named_parameters())
    if not named:
        raise ArgumentError(f"muon_adamw got no parameters: this {type(model).__name__} has none")
    to_muon, to_adamw = _parameters_matching(model, muon), _parameters_matching(model, adamw)
    if both := [name for name, parameter in named.items() if parameter in to_muon & to_adamw]:
        raise ArgumentError(f"muon_adamw: both muon= and adamw= name {', '.join(both)}")
    hidden = (_hidden_matrices(model) | to_muon) - to_adamw
    split = {"Muon": [name for name in named if named[name] in hidden]}
    split["AdamW"] = [name for name in named if named[name] not in hidden]
    optimizers: list[Optimizer] = []
    if matrices := [named[name] for name in split["Muon"]]:
        optimizers.append(Muon(matrices, lr, momentum=momentum, weight_decay=weight_decay, ns_steps=ns_steps))
    if others := [named[name] for name in split["AdamW"]]:
        optimizers.append(AdamW(others, adamw_lr, adamw_betas, weight_decay=adamw_weight_decay))
    result = MuonAdamW(*optimizers)
    result.split = split
    return result


def _parameters_matching(model: nn.Module, globs: str | Iterable[str]) -> set[Tensor]:
    named = dict(model.named_parameters(remove_duplicate=False))
    found: set[Tensor] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        if not (matches := [value for name, value in named.items() if fnmatchcase(name, glob)]):
            raise ArgumentError(f"muon_adamw: no parameter is called {glob!r}; there are {', '.join(named)}")
        found.update(matches)
    return found


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The weight matrices of the hidden layers. A shared weight counts only if it is hidden in every place."""
    heads = [module for name, module in model._tree() if name.rpartition(".")[2] in _HEADS]
    ends = [part for head in heads for part in list(_outer_linears(head))[-1:] or [head]]
    ends = ends or list(_outer_linears(model))[-1:]
    matrices: set[Tensor] = set()
    others: set[Tensor] = set()
    for module in model.modules():
        is_outer = isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm)
        is_outer |= any(module is end for end in ends)
        for name, value in vars(module).items():
            if isinstance(value, nn.Parameter):
                is_matrix = value.ndim == 2 and value.dtype.kind != "c"
                is_hidden = is_matrix and not is_outer and not any(word in name.lower() for word in _NOT_HIDDEN)
                (matrices if is_hidden else others).add(value)
    return matrices - others


def _outer_linears(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Linear):
        yield module
    for child in module.children():
        if isinstance(child, nn.Linear | nn.Sequential | nn.ModuleList):
            yield from _outer_linears(child)
