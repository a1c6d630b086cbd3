"""The layers' functions, and the losses."""

from locograd.nn._activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from locograd.nn._attend import scaled_dot_product_attention
from locograd.nn._dense import dropout, linear
from locograd.nn._embedding import embedding, one_hot
from locograd.nn._losses import cross_entropy, mse_loss
from locograd.nn._normalisation import batch_norm, group_norm, layer_norm, normalize, rms_norm
from locograd.nn._spatial import conv2d, max_pool2d

__all__ = [
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "max_pool2d",
    "mish",
    "mse_loss",
    "normalize",
    "one_hot",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
