"""`export`: `recording` calls the module, `builder` translates its ops by their rules, and `writing` saves.

An op needs no rule. Without one it is exported in its `decomposed` form, or else refused by name.
"""

from locograd.onnx._export import arrays, elementwise, layers  # noqa: F401
from locograd.onnx._export.recording import export

__all__ = ["export"]
