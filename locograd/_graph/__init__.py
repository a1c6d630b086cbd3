"""The computation graph: nodes that apply ops to inputs, with no decision yet on how or where they run.

Start with `op` (what an op declares), `signature` (how its axes may be chunked) and `node` (recording).
"""

from locograd._graph.node import Node, apply, grad_mode, in_recorded_order, keeping_origin, recording, topological
from locograd._graph.op import KERNEL_FLOATS, KERNEL_NUMBERS, Fusion, Op, Place, trait
from locograd._graph.signature import Axis, Label, Signature, Spec, Window

__all__ = [
    "KERNEL_FLOATS",
    "KERNEL_NUMBERS",
    "Axis",
    "Fusion",
    "Label",
    "Node",
    "Op",
    "Place",
    "Signature",
    "Spec",
    "Window",
    "apply",
    "grad_mode",
    "in_recorded_order",
    "keeping_origin",
    "recording",
    "topological",
    "trait",
]
