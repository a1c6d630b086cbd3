"""Loss functions as layers. An option is keyword-only if, in PyTorch, one that is missing here comes before it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from locograd._functions.dispatch.labels import labelled_like
from locograd._tensor.labels import is_labelled
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._layer import Layer


class Weighted(Layer):
    """A loss whose weights are buffers. One that was given as an xarray DataArray keeps its labels."""

    weight: Tensor | None
    _labels: Mapping[str, Any] = {}  # the DataArrays that weights were given as

    def _register_weight(self, name: str, value: Any) -> None:
        self.register_buffer(name, value)
        if is_labelled(value):
            self._labels = {**self._labels, name: value.copy(data=np.broadcast_to(0, value.shape))}

    def _labelled_weight(self, name: str) -> Any:
        weight = getattr(self, name)
        return weight if weight is None else labelled_like(self._labels.get(name), weight)


class MSELoss(Layer):
    """The squared error. Unlike PyTorch's, it does not broadcast; see `functional.mse_loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)


class L1Loss(Layer):
    """The absolute error. Unlike PyTorch's, it does not broadcast; see `functional.l1_loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Layer):
    """The absolute error, smoothed within `beta` of zero. Unlike PyTorch's, it does not broadcast."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Layer):
    """Half the squared error within `delta` of zero, and linear beyond. Unlike PyTorch's, it does not broadcast."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        self.reduction, self.delta = reduction, delta

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(Layer):
    """The Kullback-Leibler divergence. Unlike PyTorch's, it does not broadcast; see `functional.kl_div`."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(Weighted):
    """The binary cross-entropy of probabilities. Unlike in PyTorch, the options after `weight` are keyword-only."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        self._register_weight("weight", weight)
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.binary_cross_entropy(input, target, self._labelled_weight("weight"), reduction=self.reduction)


class BCEWithLogitsLoss(Weighted):
    """The binary cross-entropy of logits. Unlike in PyTorch, the options after `weight` are keyword-only."""

    pos_weight: Tensor | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        self._register_weight("weight", weight)
        self._register_weight("pos_weight", pos_weight)
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            input,
            target,
            self._labelled_weight("weight"),
            reduction=self.reduction,
            pos_weight=self._labelled_weight("pos_weight"),
        )


class NLLLoss(Weighted):
    """The negative log-likelihood of labels. Unlike in PyTorch, the options after `weight` are keyword-only."""

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        self._register_weight("weight", weight)
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.nll_loss(
            input, target, self._labelled_weight("weight"), ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(Weighted):
    """The cross-entropy of logits; see `functional.cross_entropy`. The options after `weight` are keyword-only."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        self._register_weight("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing

    def forward(self, input: Any, target: Any) -> Tensor:
        return functional.cross_entropy(
            input,
            target,
            self._labelled_weight("weight"),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
