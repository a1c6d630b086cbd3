"""Operators that a file has spelled out at the cost of precision are put together again."""

from collections.abc import Mapping

from locograd.onnx._program import OnnxNode, Program


def join_log_softmax(program: Program) -> None:
    """``shifted - log(sum(exp(shifted)))`` rounds the logarithm of a probability near one to zero."""
    if program.opset < 13:  # LogSoftmax then joined axes, and had no such definition
        return
    makers = {step.outputs[0]: step for step in program.steps if len(step.outputs) == 1}
    for step in program.steps:
        if (axis := _log_softmax_axis(step, makers, program)) is not None:
            step.kind, step.inputs, step.attributes = "LogSoftmax", step.inputs[:1], {"axis": axis}


def _log_softmax_axis(last: OnnxNode, makers: Mapping[str, OnnxNode], program: Program) -> int | None:
    chain = [last]
    for kind in ("Log", "ReduceSum", "Exp", "Sub", "ReduceMax"):
        step = makers.get(chain[-1].inputs[chain[-1].kind == "Sub"]) if last.kind == "Sub" else None
        if step is None or step.kind != kind:
            return None
        chain.append(step)
    _, _, total, _, shifted, peak = chain
    axes = program.constants.get(total.inputs[-1])
    is_one_formula = last.inputs[0] == shifted.outputs[0] and shifted.inputs[0] == peak.inputs[0]
    if not is_one_formula or axes is None or axes.size != 1 or not total.attributes.get("keepdims", 1):
        return None
    return int(axes.item())
