"""Handles files from PyTorch's older, TorchScript exporter. They have no metadata, so it goes by values' names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import product

import numpy as np

from locograd._base.dtypes import FLOATS
from locograd.onnx._program import OnnxNode, Program
from locograd.onnx._pytorch.faults import EXPORT_AGAIN
from locograd.onnx._pytorch.restoring import derive
from locograd.onnx._roles import NEVER_TRAINED, Roles, split_copies, uses_in
from locograd.onnx._types import Known
from locograd.onnx._untrainable import Faults

_FOLDED = re.compile(r"(onnx::\w+_|val_)?\d+")  # the names of what the exporter has worked out
_REARRANGED = {("MatMul", 1), ("PRelu", 1), *product(("LSTM", "GRU", "RNN"), (1, 2, 3))}


def restore_dropout(program: Program) -> None:
    """Turns on attention's dropout, which is written without the input that does so."""
    for node in program.nodes:
        if node.kind == "Dropout" and len(node.inputs) == 2:
            node.attributes["training_mode"] = True


def restore_ties(program: Program, initializers: dict[str, Known]) -> None:
    """Separates equal initialisers that were stored once, and ties those that were stored twice."""
    layers = {name: re.sub(r"_\d+/", "/", node.name) for node in program.nodes for name in node.inputs[1:2]}

    def is_tied(node: OnnxNode) -> bool:
        first, other = layers.get(node.inputs[0]), layers.get(node.outputs[0])  # a second call of `/fc/` is `/fc_1/`
        return bool(_FOLDED.fullmatch(node.inputs[0]) and first and first == other)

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


def faults_of(program: Program, initializers: Mapping[str, Known], state: Roles, stated: Roles) -> Faults:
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
    """Weights that were only reshaped or sliced: GroupNorm's, and the parts of attention's bias."""
    weights = set[str]()
    stages = {"InstanceNormalization": "Reshape", "Reshape": "Mul", "Mul": "Add"}
    awaited: dict[str, str] = {}
    products = {node.outputs[0] for node in program.nodes if node.kind == "MatMul" and node.inputs[1] in initializers}
    for node in program.nodes:
        if node.kind == "InstanceNormalization" or (node.inputs and awaited.get(node.inputs[0]) == node.kind):
            awaited[node.outputs[0]] = stages.get(node.kind, "")
            weights.update(node.inputs[1:])
        elif node.kind == "Add" and node.inputs[1] in products and np.ndim(initializers.get(node.inputs[0], 0)) == 1:
            weights.add(node.inputs[0])
    return weights
