"""Writing a module as ONNX, by translating the op records that its `forward` records."""

from locograd.onnx._export import arrays, elementwise, layers  # noqa: F401
from locograd.onnx._export.recording import export

__all__ = ["export"]
