"""Infers which initialisers are parameters, buffers or constants from their uses, since ONNX does not say."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Literal, TypeAlias

import numpy as np

from locograd._base.dtypes import FLOATS
from locograd._base.modes import in_context_copy
from locograd.onnx._program import OnnxNode, Program
from locograd.onnx._types import Known, Proto

Role: TypeAlias = Literal["parameter", "frozen", "buffer"]  # all other initialisers are constants
Roles: TypeAlias = Mapping[str, Role]  # by initialiser
Use: TypeAlias = tuple[str, int]  # an operator and the position of its input

ROLE_NOTE = "locograd "  # with the role, the doc string of an exported initialiser
_PYTORCH_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
_NOTES: dict[str, Role] = {
    **dict.fromkeys((f"{ROLE_NOTE}parameter", "PARAMETER"), "parameter"),
    **dict.fromkeys((f"{ROLE_NOTE}buffer", "BUFFER", "CONSTANT_TENSOR"), "buffer"),
    f"{ROLE_NOTE}frozen": "frozen",
}

_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}
NEVER_TRAINED = {
    *_STATISTICS,
    *product(("Clip", "RotaryEmbedding"), (1, 2)),
    *product(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), (0, 1)),
    *(("Shape", 0), ("Size", 0), ("CastLike", 1), ("Pad", 2), ("OneHot", 2), ("Attention", 3)),
    *(("NegativeLogLikelihoodLoss", 2), ("SoftmaxCrossEntropyLoss", 2)),
}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"}
_MASKED, _MASKED_IN_FLOAT16 = -1e30, -65504  # exporters spell minus infinity as the lowest float


def stated_roles(graph: Proto) -> dict[str, Role]:
    """The roles that `export`, or PyTorch's newer exporter, has written into the file."""
    notes = [(value.name, value.doc_string) for value in graph.initializer]
    notes += [
        (value.name, e.value) for value in graph.value_info for e in value.metadata_props if e.key == _PYTORCH_KEY
    ]
    return {name: _NOTES[note] for name, note in notes if note in _NOTES}


def _all_nodes(program: Program) -> Iterator[OnnxNode]:
    for node in program.nodes:
        yield node
        for inner in node.programs():
            yield from _all_nodes(inner)


def uses_in(program: Program) -> Mapping[str, set[Use]]:
    uses = defaultdict[str, set[Use]](set)
    for node in _all_nodes(program):
        for position, name in enumerate(node.inputs):
            uses[name].add((node.kind, position))
    return uses


def split_copies(
    program: Program, initializers: dict[str, Known], is_tied: Callable[[OnnxNode], bool] = lambda _: False
) -> None:
    """Separates equal initialisers, which the TorchScript exporter stores once with an Identity for each other name."""
    kept = []
    for node in program.nodes:
        if node.kind == "Identity" and node.inputs[0] in initializers and not is_tied(node):
            initializers[node.outputs[0]] = initializers[node.inputs[0]]
        else:
            kept.append(node)
    program.nodes = kept


def split_statistics(program: Program, initializers: dict[str, Known]) -> None:
    """Gives each BatchNorm its own statistics. Exporters store equal initialisers, such as all ones, only once."""
    uses, taken = uses_in(program), set()
    for node in (node for node in program.nodes if node.kind == "BatchNormalization"):
        inputs = list(node.inputs)
        for position, suffix in ((3, "running_mean"), (4, "running_var")):
            name = inputs[position]
            if name in initializers and (name in taken or uses[name] != {(node.kind, position)}):
                inputs[position] = f"{node.outputs[0]}.{suffix}"
                initializers[inputs[position]] = initializers[name]
            taken.add(name)
        node.inputs = tuple(inputs)


def infer_roles(program: Program, initializers: Mapping[str, Known], stated: Roles) -> dict[str, Role]:
    uses = uses_in(program)
    found = {
        name: _role(name, value, uses[name], stated.get(name))
        for name, value in initializers.items()
        if value.dtype in FLOATS and name not in program.for_shapes
    }
    return {name: role for name, role in found.items() if role}


@in_context_copy
def _role(name: str, value: Known, uses: set[Use], stated: Role | None) -> Role | None:
    if stated:
        return stated
    if uses & _STATISTICS or name.endswith((".running_mean", ".running_var")):
        return "buffer"
    if uses and uses <= NEVER_TRAINED:
        return None
    if re.fullmatch(r"val_\d+", name) and value.ndim == 1 and ((value == 0).all() or (value == 1).all()):
        return None  # PyTorch's stand-in for a scale or a bias that the layer does not have
    if value.size > 1:
        masked = _MASKED_IN_FLOAT16 if value.dtype == np.float16 else _MASKED
        with np.errstate(all="ignore"):
            return None if float(value.min()) <= masked else "parameter"
    in_a_layer = any(position and (kind in _LAYERS or kind.endswith("Normalization")) for kind, position in uses)
    return "parameter" if in_a_layer or name.endswith(("weight", "bias")) else None
