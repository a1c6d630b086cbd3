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

    def forward(self, input: Any) -> Tensor:
        return functional.dropout(input, self.p, self.training)


class Dropout2d(Dropout):
    """`Dropout` of whole channels of ``(batch, channels, ...)``."""

    def forward(self, input: Any) -> Tensor:
        return functional.dropout2d(input, self.p, self.training)


class Dropout1d(Dropout):
    """`Dropout` of whole channels of ``(batch, channels, length)``, with or without the batch."""

    def forward(self, input: Any) -> Tensor:
        return functional.dropout1d(input, self.p, self.training)


class Dropout3d(Dropout):
    """`Dropout` of whole channels of ``(batch, channels, depth, height, width)``, with or without the batch."""

    def forward(self, input: Any) -> Tensor:
        return functional.dropout3d(input, self.p, self.training)
