"""ONNX's operators, written with locograd's functions, one family in each file. Importing them registers them."""

from locograd.onnx._operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    creation,
    indexing,
    layers,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
)
from locograd.onnx._operators.functions import DEFINED
from locograd.onnx._registry import OPERATORS

__all__ = ["DEFINED", "OPERATORS"]
