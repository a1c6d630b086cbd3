"""Files of PyTorch's older exporter. They have no notes, so only the names of their values tell anything."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from locograd._base.dtypes import FLOATS
from locograd.onnx._program import OnnxNode, Program
from locograd.onnx._pytorch.faults import EXPORT_AGAIN
from locograd.onnx._pytorch.restoring import derive
from locograd.onnx._roles import NEVER_TRAINED, Role, split_copies, uses_in
from locograd.onnx._types import Known
from locograd.onnx._untrainable import Faults

_FOLDED = re.compile(r"(onnx::\w+_|val_)?\d+")  # the names of what the exporter has worked out
_REARRANGED = {
    ("MatMul", 1),
    ("PRelu", 1),
    *((kind, position) for kind in ("LSTM", "GRU", "RNN") for position in (1, 2, 3)),
}


def restore_dropout(program: Program) -> None:
    """Attention's dropout is written without the input that turns it on."""
    for step in program.steps:
        if step.kind == "Dropout" and len(step.inputs) == 2:
            step.attributes["training_mode"] = True


def restore_ties(program: Program, initializers: dict[str, Known]) -> None:
    """Equal initialisers are stored once, and a tied one may be stored twice."""
    layers = {name: re.sub(r"_\d+/", "/", step.name) for step in program.steps for name in step.inputs[1:2]}

    def is_tied(step: OnnxNode) -> bool:
        first, other = layers.get(step.inputs[0]), layers.get(step.outputs[0])  # a second call of `/fc/` is `/fc_1/`
        return bool(_FOLDED.fullmatch(step.inputs[0]) and first and first == other)

    split_copies(program, initializers, is_tied)

    def outline(matrix: Known) -> object:
        return matrix.shape, matrix[:1].tobytes()

    matrices = {name: value for name, value in initializers.items() if value.ndim == 2 and value.size}
    named = defaultdict[object, list[str]](list)
    for name, value in matrices.items():
        if not _FOLDED.fullmatch(name):
            named[outline(value.T)].append(name)
    for name, value in matrices.items():
        for source in named[outline(value)] if _FOLDED.fullmatch(name) else ():
            if np.array_equal(value, matrices[source].T) and (value != value.flat[0]).any():
                derive(program, initializers, name, "Transpose", source)
                break


def faults_of(
    program: Program, initializers: Mapping[str, Known], state: Mapping[str, Role], stated: Mapping[str, Role]
) -> Faults:
    faults, uses, of_layers = Faults(), uses_in(program), _scales_and_shifts(program, initializers)
    for name, value in initializers.items():
        role = state.get(name)
        is_lone_number = role is None and value.size == 1 and name not in program.for_shapes
        if value.dtype not in FLOATS or name in stated or uses[name] <= NEVER_TRAINED:
            continue
        if role == "parameter" and _FOLDED.fullmatch(name):
            if not uses[name] - {("Identity", 0)} <= _REARRANGED and name not in of_layers:
                what = "a BatchNorm" if uses[name] & {("Conv", 1), ("Conv", 2)} else "parameters or buffers"
                faults.weights[name] = f"the exporter has folded {what} into {name}. {EXPORT_AGAIN}"
        elif is_lone_number or (role == "parameter" and not re.search("weight|bias", name.rpartition(".")[2])):
            way = EXPORT_AGAIN.replace("only other weights", "the parameters")
            faults.guesses[name] = f"it does not say whether {name} is a parameter or a buffer. {way}"
    return faults


def _scales_and_shifts(program: Program, initializers: Mapping[str, Known]) -> set[str]:
    """GroupNorm's, which have been given more axes, and the pieces of attention's bias."""
    weights = set[str]()
    stages = {"InstanceNormalization": "Reshape", "Reshape": "Mul", "Mul": "Add"}
    awaited: dict[str, str] = {}
    products = {step.outputs[0] for step in program.steps if step.kind == "MatMul" and step.inputs[1] in initializers}
    for step in program.steps:
        if step.kind == "InstanceNormalization" or (step.inputs and awaited.get(step.inputs[0]) == step.kind):
            awaited[step.outputs[0]] = stages.get(step.kind, "")
            weights.update(step.inputs[1:])
        elif step.kind == "Add" and step.inputs[1] in products and np.ndim(initializers.get(step.inputs[0], 0)) == 1:
            weights.add(step.inputs[0])
    return weights
