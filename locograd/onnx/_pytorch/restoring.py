"""Putting back what PyTorch's exporters leave out because prediction does not need it."""

import numpy as np

from locograd.onnx._program import OnnxNode, Program
from locograd.onnx._pytorch.notes import Call, Original, calls_of
from locograd.onnx._types import Known

# Ops whose steps read their parameters once each, in the order of the arguments.
_PLAIN_LAYERS = ("linear", "conv", "embedding", "layer_norm", "rms_norm", "_native_batch_norm", "mul", "add")


def restore_calls(program: Program, initializers: dict[str, Known], original: Original) -> None:
    """Gradients stop where they stopped, and what was exported in train mode follows the mode."""
    calls = calls_of(program)
    draws = {f"%{call.name}": call for call in calls if call.op == "bernoulli"}
    statistics = {f"%{name}": target for name, (kind, target) in original.signature.items() if kind == "BUFFER"}
    for call in calls:
        for step in call.steps:
            if (call.op, step.kind) == ("detach", "Identity"):
                step.attributes["detach"] = True
            elif (call.op, step.kind) == ("embedding", "Gather") and (row := call.argument(2)).isdigit():
                step.attributes["padding_idx"] = int(row)
            elif call.drops_attention and step.kind == "Dropout":
                step.inputs, step.attributes["training_mode"] = step.inputs[:2], True
            elif call.updates_statistics and step.kind == "BatchNormalization":
                _restore_batch_norm(initializers, step, call, statistics)
            elif (call.op, step.kind) == ("div", "Div") and (draw := draws.get(call.argument(0))):
                _restore_dropout(program, step, draw, call)


def _restore_batch_norm(initializers: dict[str, Known], step: OnnxNode, call: Call, statistics: dict[str, str]) -> None:
    """The exporter writes it in eval mode, with an Identity for each new value of its statistics."""
    names, momentum = [statistics.get(call.argument(position), "") for position in (3, 4)], call.number(6)
    values = [initializers.get(name, initializers.get(read)) for name, read in zip(names, step.inputs[3:], strict=True)]
    if not all(names) or momentum is None or values[0] is None or values[1] is None:
        return
    initializers.update({names[0]: values[0], names[1]: values[1]})  # each may have been stored with its equals
    news = [f"{step.outputs[0]} {kind}" for kind in ("mean", "variance")]
    updated = dict(zip(step.inputs[3:], zip(names, news, strict=True), strict=True))
    for other in call.steps:
        if other.kind == "Identity" and other.inputs[0] in updated:
            statistics[f"%{other.outputs[0]}"], new = updated[other.inputs[0]]
            other.inputs = (new,)
    step.inputs, step.outputs = (*step.inputs[:3], *names), (step.outputs[0], *news)
    step.attributes.update(training_mode=1, momentum=1 - momentum)


def _restore_dropout(program: Program, step: OnnxNode, draw: Call, call: Call) -> None:
    """Dropout of whole channels or rows is spelled ``bernoulli(kept) / kept``, which would go on in eval mode."""
    if (kept := draw.number(1, "p")) and kept == call.number(1):
        zeros = OnnxNode("Sub", step.name, (step.inputs[0],) * 2, (f"{step.outputs[0]} zeros",), {})
        ones = OnnxNode("Exp", step.name, zeros.outputs, (f"{step.outputs[0]} ones",), {})
        position = program.steps.index(step)
        program.steps[position:position] = [zeros, ones]
        step.kind, step.inputs, step.attributes = "Dropout", ones.outputs, {"ratio": 1 - kept, "training_mode": True}


def restore_statistics(program: Program) -> None:
    """PyTorch's running variance is unbiased, and a layer that is called again goes on from its new statistics."""
    latest: dict[str, str] = {}
    for step in program.steps:
        if step.kind == "BatchNormalization" and step.attributes.get("training_mode"):
            olds, step.attributes["unbiased"] = step.inputs[3:], True
            step.inputs = (*step.inputs[:3], *(latest.get(old, old) for old in olds))
            latest.update((old, new) for old, new in zip(olds, step.outputs[1:], strict=False) if new)


def derive(program: Program, initializers: dict[str, Known], name: str, kind: str, source: str) -> None:
    """Have a step work out what was an initialiser."""
    del initializers[name]
    program.steps.insert(0, OnnxNode(kind, name, (source,), (name,), {}))


def restore_ties(program: Program, initializers: dict[str, Known], original: Original) -> None:
    """The optimizer stores a transposed copy of a small weight for each linear layer that uses it."""
    firsts: dict[str, str] = {}
    for name, own in list(original.parameters_in.items()):
        source = min(own)
        if original.folded_from.get(name) != {source} or not original.is_rearranged(name):
            continue
        first, kind = (source, "Transpose") if source in initializers else (firsts.setdefault(source, name), "Identity")
        expected = initializers[first].T if kind == "Transpose" else initializers[first]
        if first != name and np.array_equal(initializers[name], expected):
            derive(program, initializers, name, kind, first)
            del original.parameters_in[name]


def split_equals(program: Program, initializers: dict[str, Known], original: Original) -> None:
    """The optimizer stores equal parameters once, such as new layers' ones and zeros."""
    lacking = original.lacking()
    for call in calls_of(program):
        wanted, strangers = [name for name in original.taken_by(call) if name in lacking], original.strangers(call)
        if call.op.startswith(_PLAIN_LAYERS) and len(wanted) == len(strangers):
            for target, (step, position) in zip(wanted, strangers, strict=True):
                read = step.inputs[position]
                if not original.is_rearranged(read):
                    continue
                name = f"{target}.T" if read in original.folded_from else target
                initializers[name], original.parameters_in[name] = initializers[read], {target}
                original.folded_from.update({name: {target}} if name != target else {})
                step.inputs = (*step.inputs[:position], name, *step.inputs[position + 1 :])
