"""Rewrites a log-softmax that a file has decomposed back into one operator, which is more precise."""

from collections.abc import Mapping

from locograd.onnx._program import OnnxNode, Program


def join_log_softmax(program: Program) -> None:
    """Replaces ``shifted - log(sum(exp(shifted)))``, which rounds the logarithm of a probability near one to zero."""
    if program.opset < 13:  # LogSoftmax then joined axes, and had no such definition
        return
    producers = {node.outputs[0]: node for node in program.nodes if len(node.outputs) == 1}
    for node in program.nodes:
        if (axis := _log_softmax_axis(node, producers, program)) is not None:
            node.kind, node.inputs, node.attributes = "LogSoftmax", node.inputs[:1], {"axis": axis}


def _log_softmax_axis(last: OnnxNode, producers: Mapping[str, OnnxNode], program: Program) -> int | None:
    pattern = [last]
    for kind in ("Log", "ReduceSum", "Exp", "Sub", "ReduceMax"):
        node = producers.get(pattern[-1].inputs[pattern[-1].kind == "Sub"]) if last.kind == "Sub" else None
        if node is None or node.kind != kind:
            return None
        pattern.append(node)
    _, _, total, _, shifted, peak = pattern
    axes = program.constants.get(total.inputs[-1])
    is_one_formula = last.inputs[0] == shifted.outputs[0] and shifted.inputs[0] == peak.inputs[0]
    if not is_one_formula or axes is None or axes.size != 1 or not total.attributes.get("keepdims", 1):
        return None
    return int(axes.item())
