"""The graph of op records: what a computation is, before anyone decides how to run it."""

from locograd._graph.node import Node, apply, grad_mode, in_recorded_order, keeping_origin, recording, topological
from locograd._graph.op import Fusion, Op, Place
from locograd._graph.signature import Axis, Label, Signature, Spec, Window

__all__ = [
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
]
