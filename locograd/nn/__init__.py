"""Neural network layers, with the names, arguments, defaults and parameter layouts of `torch.nn`.

Every layer differs from PyTorch's in these ways; its own docstring gives any others. Any axis of an input may be
chunked, and the result does not depend on that. A layer takes no `device`: see `Module.to` and `Module.shard`.
Parameters are float32 unless `dtype` is given, and a layer computes in their dtype, whatever the input's.
`inplace` makes no difference. In the source, start at `Module`; the layers in `_modules` call `functional`.
"""

from locograd.nn import functional, init, utils
from locograd.nn._module import Module
from locograd.nn._modules._activation import (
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
from locograd.nn._modules._attention import MultiheadAttention, TransformerBlock
from locograd.nn._modules._containers import ModuleDict, ModuleList, ParameterList, Sequential
from locograd.nn._modules._convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from locograd.nn._modules._dropout import Dropout, Dropout2d
from locograd.nn._modules._embedding import ByteEmbedding, Embedding
from locograd.nn._modules._linear import Identity, Linear
from locograd.nn._modules._loss import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from locograd.nn._modules._mamba import EmpyrealmCore, Mamba3
from locograd.nn._modules._normalisation import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from locograd.nn._modules._pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from locograd.nn._modules._recurrent import GRU, LSTM, RNN
from locograd.nn._modules._resizing import Flatten, Unflatten, Upsample
from locograd.nn._parameter import Parameter

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "ByteEmbedding",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "EmpyrealmCore",
    "Flatten",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "Mamba3",
    "MaxPool1d",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "PReLU",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "TransformerBlock",
    "Unflatten",
    "Upsample",
    "functional",
    "init",
    "utils",
]
