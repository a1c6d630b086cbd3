"""The layers' functions, and the losses."""

from locograd.nn._dense import dropout, linear, log_softmax, relu, softmax
from locograd.nn._losses import cross_entropy, mse_loss
from locograd.nn._spatial import conv2d, max_pool2d

__all__ = [
    "conv2d",
    "cross_entropy",
    "dropout",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "softmax",
]
