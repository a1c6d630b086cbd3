"""Rewrites a graph to put back what PyTorch's exporters drop: train mode, `detach`, tied and equal weights."""

import numpy as np

from locograd.onnx._program import OnnxNode, Program
from locograd.onnx._pytorch.notes import Call, Original, calls_of
from locograd.onnx._types import Known

# Ops whose nodes read their parameters once each, in the order of the arguments.
_PLAIN_LAYERS = ("linear", "conv", "embedding", "layer_norm", "rms_norm", "_native_batch_norm", "mul", "add")


def restore_calls(program: Program, initializers: dict[str, Known], original: Original) -> None:
    """Restores `detach`, ``padding_idx``, and the train mode of dropout and BatchNorm, from the original calls."""
    calls = calls_of(program)
    draws = {f"%{call.name}": call for call in calls if call.op == "bernoulli"}
    statistics = {f"%{name}": target for name, (kind, target) in original.signature.items() if kind == "BUFFER"}
    for call in calls:
        for node in call.nodes:
            if (call.op, node.kind) == ("detach", "Identity"):
                node.attributes["detach"] = True
            elif (call.op, node.kind) == ("embedding", "Gather") and (row := call.argument(2)).isdigit():
                node.attributes["padding_idx"] = int(row)
            elif call.drops_attention and node.kind == "Dropout":
                node.inputs, node.attributes["training_mode"] = node.inputs[:2], True
            elif call.updates_statistics and node.kind == "BatchNormalization":
                _restore_batch_norm(initializers, node, call, statistics)
            elif (call.op, node.kind) == ("div", "Div") and (draw := draws.get(call.argument(0))):
                _restore_dropout(program, node, draw, call)


def _restore_batch_norm(initializers: dict[str, Known], node: OnnxNode, call: Call, statistics: dict[str, str]) -> None:
    """Restores train mode. The exporter writes eval mode, with an Identity for each new value of the statistics."""
    names, momentum = [statistics.get(call.argument(position), "") for position in (3, 4)], call.number(6)
    values = [initializers.get(name, initializers.get(read)) for name, read in zip(names, node.inputs[3:], strict=True)]
    if not all(names) or momentum is None or values[0] is None or values[1] is None:
        return
    initializers.update({names[0]: values[0], names[1]: values[1]})  # each may have been stored with its equals
    news = [f"{node.outputs[0]} {kind}" for kind in ("mean", "variance")]
    updated = dict(zip(node.inputs[3:], zip(names, news, strict=True), strict=True))
    for other in call.nodes:
        if other.kind == "Identity" and other.inputs[0] in updated:
            statistics[f"%{other.outputs[0]}"], new = updated[other.inputs[0]]
            other.inputs = (new,)
    node.inputs, node.outputs = (*node.inputs[:3], *names), (node.outputs[0], *news)
    node.attributes.update(training_mode=1, momentum=1 - momentum)


def _restore_dropout(program: Program, node: OnnxNode, draw: Call, call: Call) -> None:
    """Makes a Dropout of ``bernoulli(kept) / kept``, which drops channels or rows and would go on in eval mode."""
    if (kept := draw.number(1, "p")) and kept == call.number(1):
        zeros = OnnxNode("Sub", node.name, (node.inputs[0],) * 2, (f"{node.outputs[0]} zeros",), {})
        ones = OnnxNode("Exp", node.name, zeros.outputs, (f"{node.outputs[0]} ones",), {})
        position = program.nodes.index(node)
        program.nodes[position:position] = [zeros, ones]
        node.kind, node.inputs, node.attributes = "Dropout", ones.outputs, {"ratio": 1 - kept, "training_mode": True}


def restore_statistics(program: Program) -> None:
    """Makes the running variance unbiased, as in PyTorch, and a layer's second call use the first's statistics."""
    latest: dict[str, str] = {}
    for node in program.nodes:
        if node.kind == "BatchNormalization" and node.attributes.get("training_mode"):
            olds, node.attributes["unbiased"] = node.inputs[3:], True
            node.inputs = (*node.inputs[:3], *(latest.get(old, old) for old in olds))
            latest.update((old, new) for old, new in zip(olds, node.outputs[1:], strict=False) if new)


def derive(program: Program, initializers: dict[str, Known], name: str, kind: str, source: str) -> None:
    """Replaces the initialiser `name` by a node that computes it from `source`."""
    del initializers[name]
    program.nodes.insert(0, OnnxNode(kind, name, (source,), (name,), {}))


def restore_ties(program: Program, initializers: dict[str, Known], original: Original) -> None:
    """Ties weights again: the optimizer stores a transposed copy of a small one for each linear layer that uses it."""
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
    """Separates parameters that the optimizer stored once because they were equal, like new layers' ones and zeros."""
    lacking = original.lacking()
    for call in calls_of(program):
        wanted, foreign_reads = (
            [name for name in original.taken_by(call) if name in lacking],
            original.foreign_reads(call),
        )
        if call.op.startswith(_PLAIN_LAYERS) and len(wanted) == len(foreign_reads):
            for target, (node, position) in zip(wanted, foreign_reads, strict=True):
                read = node.inputs[position]
                if not original.is_rearranged(read):
                    continue
                name = f"{target}.T" if read in original.folded_from else target
                initializers[name], original.parameters_in[name] = initializers[read], {target}
                original.folded_from.update({name: {target}} if name != target else {})
                node.inputs = (*node.inputs[:position], name, *node.inputs[position + 1 :])
