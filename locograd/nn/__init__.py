"""Layers and models, spelled as in PyTorch."""

from locograd.nn import functional, init
from locograd.nn._activation_layers import (
    ELU,
    GELU,
    GLU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from locograd.nn._containers import ModuleDict, ModuleList, ParameterList, Sequential
from locograd.nn._embedding import Embedding
from locograd.nn._layers import Conv2d, Dropout, Flatten, Identity, Linear, MaxPool2d
from locograd.nn._module import Module, Parameter
from locograd.nn._normalisation_layers import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from locograd.nn._transformer import ByteEmbedding, MultiheadAttention, TransformerBlock

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "BatchNorm1d",
    "BatchNorm2d",
    "ByteEmbedding",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "PReLU",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "TransformerBlock",
    "functional",
    "init",
]
