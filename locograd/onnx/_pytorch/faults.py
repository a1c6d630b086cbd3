"""Finds the weights that cannot train as the original's did, in a file from PyTorch's dynamo exporter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from locograd.onnx._program import READS_NO_VALUES, Program
from locograd.onnx._pytorch.notes import Call, Original, calls_of
from locograd.onnx._types import Known
from locograd.onnx._untrainable import Faults

EXPORT_AGAIN = (
    "Export it with torch.onnx.export(model, ..., dynamo=True, optimize=False), in the mode in which it is to be "
    "trained, or name only other weights in trainable="
)
_NO_EXPORT = "No export keeps that: write the model with locograd.nn, and load PyTorch's state_dict into it"

_ONLY_REARRANGE_WEIGHTS = ("linear", "matmul", "conv", "lstm", "gru", "rnn", "group_norm", "prelu", "_prelu")
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_CHANGING_NOTHING = re.compile(r"(clone|alias|contiguous|to|_to_copy|type_as|view|expand|slice|reshape)(_\d+)?")
_ARITHMETIC = re.compile(r"(add|sub|mul|div)(_\d+)?")


def faults_of(program: Program, initializers: Mapping[str, Known], original: Original) -> Faults:
    calls, faults = calls_of(program), Faults()
    causes = [
        *_folded_weights(calls, initializers, original),
        *_merged_weights(calls, original),
        *_weights_of_dropped_ops(program, calls, original),
    ]
    faults.weights = {name: f"{cause}. {EXPORT_AGAIN}" for name, cause in reversed(causes)}
    lacking = original.lacking()
    for call in calls:
        for name in sorted(lacking.intersection(original.taken_by(call))):
            faults.lost[name] = fault = f"the exporter has folded or dropped the parameter {name}. {EXPORT_AGAIN}"
            reads = {node.inputs[position] for node, position in call.reads()}
            beside = [other for other in reads if other in original.parameters_in or other in faults.weights]
            for other in beside or original.parameters_in:
                faults.weights.setdefault(other, fault)
        if call.op == "embedding" and call.argument(3, "scale_grad_by_freq") == "True":
            fault = f"an embedding scales its gradients by frequency. {_NO_EXPORT}"
            faults.weights.update(dict.fromkeys(_weights_of(call, original), fault))
    faults.in_train_mode = next(_lost_of_train_mode(program, calls, original), "")
    return faults


def _weights_of(call: Call, original: Original) -> list[str]:
    return [name for node, position in call.reads() if (name := node.inputs[position]) in original.parameters_in]


def _folded_weights(
    calls: list[Call], initializers: Mapping[str, Known], original: Original
) -> Iterator[tuple[str, str]]:
    """The initialisers that stand for a function of parameters, or for one of several uses of a parameter."""
    verdicts: dict[str, bool] = {}  # on what was worked out inside an op: whether that only rearranged it
    for call in calls:
        for node in call.nodes:
            if "batch_norm" in call.op and node.kind in _WITH_BIAS:
                weights = (name for name in node.inputs[1:] if name in initializers)
                yield from ((name, f"the exporter has folded a BatchNorm into {name}") for name in weights)
        for name in _weights_of(call, original):
            if name.startswith("val_") and name in original.folded_from:
                is_plain = original.parameters_in[name] <= set(original.taken_by(call)) or original.is_rearranged(name)
                verdicts[name] = verdicts.get(name, True) and is_plain and call.op.startswith(_ONLY_REARRANGE_WEIGHTS)
    holders = defaultdict[str, list[str]](list)
    for name, own in original.parameters_in.items():
        if not verdicts.get(name, original.is_rearranged(name) or _is_rows_of_a_table(name, initializers[name])):
            yield name, f"the exporter has folded a function of {', '.join(sorted(own))} into {name}"
        for parameter in own:
            holders[parameter].append(name)
    for parameter, names in holders.items():
        if len(names) > 1 and not _are_distinct_parts(names, initializers, original):
            yield from ((name, f"the exporter has stored {parameter} apart as {', '.join(names)}") for name in names)


def _is_rows_of_a_table(name: str, value: Known) -> bool:
    """Whether it is an embedding of fixed positions, which trains as its table does unless a row is repeated."""
    if not re.fullmatch(r"embedding(_\d+)?", name) or not value.ndim or not value.size:
        return False
    rows = value.reshape(-1, value.shape[-1])
    return len({row.tobytes() for row in rows}) == len(rows)


def _are_distinct_parts(names: list[str], initializers: Mapping[str, Known], original: Original) -> bool:
    """Whether they come from splitting a parameter, so that each trains as its part would."""
    split = {name for name in names if any(s.startswith("split") for s in original.folded_from.get(name, ()))}
    are_parts = all(name.startswith("getitem") or name in split for name in names)
    return are_parts and len({initializers[name].tobytes() for name in names}) == len(names)


def _merged_weights(calls: list[Call], original: Original) -> Iterator[tuple[str, str]]:
    """The parameters that also stand for something else that had the same values."""
    for call in calls:
        for node, position in original.foreign_reads(call):
            name = node.inputs[position]
            is_passed_on = name not in original.folded_from and any(map(_CHANGING_NOTHING.fullmatch, call.tensors))
            if not is_passed_on and not node.notes.get("pkg.onnxscript.rewriter.rule_name"):
                yield name, f"the exporter has merged {name} with a value that {call.name} takes"


def _weights_of_dropped_ops(program: Program, calls: list[Call], original: Original) -> Iterator[tuple[str, str]]:
    """The weights affected where the optimizer dropped a no-op: a bias of zeros, a factor of one, `detach`."""
    producers = {output: call.name for call in calls for node in call.nodes for output in node.outputs}
    present = {*producers, *producers.values(), *original.folded_from, *original.signature}
    unexplained = sorted(original.lacking().difference(*map(original.taken_by, calls)))  # or tied, or never used
    varying = _downstream(program, [*program.inputs, *original.parameters_in])
    detached: list[str] = []
    for call in calls:
        tensors, node = set(call.tensors), call.nodes[0]
        reads = (node.inputs[position] for node, position in call.reads())
        unnamed = [
            name for name in reads if name in varying and not {name, producers.get(name)} & {*tensors, call.name}
        ]
        if any(name.startswith("detach") for name in tensors - present):
            detached += unnamed
        if unexplained and unnamed and any(map(_ARITHMETIC.fullmatch, tensors - present)):
            cause = f"the exporter has dropped a factor of one or a term of zero, perhaps {', '.join(unexplained):.200}"
            yield from ((name, cause) for name in original.parameters_in)
        if call.op.startswith(("linear", "conv")) and node.kind in _WITH_BIAS and len(node.inputs) < len(tensors):
            yield from ((name, f"the exporter has dropped the bias of {name}") for name in _weights_of(call, original))
    for name in _upstream(program, detached).intersection(original.parameters_in):
        yield name, f"the exporter has dropped a detach() that follows {name}"


def _downstream(program: Program, names: Iterable[str]) -> set[str]:
    found = set(names)
    for node in program.nodes:
        if node.kind not in READS_NO_VALUES and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _upstream(program: Program, names: Iterable[str]) -> set[str]:
    found = set(names)
    for node in reversed(program.nodes):
        if node.kind not in READS_NO_VALUES and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _lost_of_train_mode(program: Program, calls: list[Call], original: Original) -> Iterator[str]:
    again = EXPORT_AGAIN.partition(", or name")[0]
    for call in calls:
        follows_mode = any(node.attributes.get("training_mode") for node in call.nodes)
        if call.updates_statistics and not follows_mode:
            yield f"the exporter has frozen the statistics of a BatchNorm that was in train mode. {again}"
        if call.drops_attention and not follows_mode:
            yield f"the exporter has dropped the dropout of an attention layer. {again}"
    updated = {name for node in program.nodes if node.attributes.get("unbiased") for name in node.inputs[3:]}
    changed = [*original.targets("BUFFER_MUTATION"), *original.targets("PARAMETER_MUTATION")]
    for call in calls:
        if call.op == "instance_norm" and call.argument(5) == "True":
            changed += original.taken_by(call, "BUFFER")
    if frozen := [name for name in changed if name not in updated and not name.endswith("num_batches_tracked")]:
        yield f"the original updates {', '.join(frozen):.200} as it runs, and the graph does not. {_NO_EXPORT}"
