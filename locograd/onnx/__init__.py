"""Models from and for other tools, as ONNX files. The `onnx` package is imported only when one is used."""

from locograd.onnx._export import export
from locograd.onnx._model import load

__all__ = ["export", "load"]
