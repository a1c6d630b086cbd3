"""Load ONNX models as trainable modules, and export modules to ONNX.

The `onnx` package is imported only when one of them is called.
"""

from locograd.onnx._export import export
from locograd.onnx._model import load

__all__ = ["export", "load"]
