"""Dropout layers."""

from typing import Any

from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import check_probability
from locograd.nn._layer import Layer


class Dropout(Layer):
    """While training, zeroes each element with probability `p`, and divides the others by ``1 - p``."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(f"{type(self).__name__}: p", p)
        self.p, self.inplace = p, inplace

    def forward(self, x: Any) -> Tensor:
        return functional.dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """`Dropout` of whole channels of ``(batch, channels, ...)``."""

    def forward(self, x: Any) -> Tensor:
        return functional.dropout2d(x, self.p, self.training)
