"""A classifier's last layer and its loss, as one layer."""

from collections.abc import Sequence
from math import prod
from typing import Any

from locograd._tensor.tensor import Tensor
from locograd.nn._modules._linear import Linear
from locograd.nn._modules._loss import Weighted
from locograd.nn.functional._linear_loss import LinearCrossEntropyOptions, linear_cross_entropy


class LinearCrossEntropyLoss(Weighted):
    """`CrossEntropyLoss` of the output of its own layer `linear`, which must be trained with the rest of the model.

    The logits have the shape ``(batch, num_classes, *out_features)``. See `functional.linear_cross_entropy`.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: Sequence[int] = (),
        bias: bool = False,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Any = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: LinearCrossEntropyOptions | None = None,
    ) -> None:
        self._register_weight("weight", weight)
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.linear = Linear(in_features, num_classes * prod(out_features), bias, dtype=dtype)
        self.options = options

    def forward(self, input: Any, target: Any) -> Tensor:
        shape, bias = (self.num_classes, *self.out_features), self.linear.bias
        return linear_cross_entropy(
            input,
            self.linear.weight.reshape(*shape, self.linear.in_features),
            target,
            linear_bias=None if bias is None else bias.reshape(shape),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )
