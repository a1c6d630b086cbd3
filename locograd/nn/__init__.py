"""Layers and models, spelled as in PyTorch."""

from locograd.nn import functional
from locograd.nn._layers import Conv2d, Dropout, Flatten, Identity, Linear, MaxPool2d, ReLU
from locograd.nn._module import Module, Parameter
from locograd.nn._sequential import Sequential

__all__ = [
    "Conv2d",
    "Dropout",
    "Flatten",
    "Identity",
    "Linear",
    "MaxPool2d",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "functional",
]
