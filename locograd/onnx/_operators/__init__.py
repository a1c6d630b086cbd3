"""ONNX's operators, a family a file. Importing them fills the table."""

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
