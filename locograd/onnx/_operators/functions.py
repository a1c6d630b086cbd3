"""Operators that the standard defines as functions of others. The `onnx` package supplies their graphs."""

from functools import lru_cache
from typing import Any

import numpy as np

from locograd._base.errors import FormatError
from locograd.onnx._program import Mode, Program
from locograd.onnx._registry import OPERATORS, Context, Operator, Value
from locograd.onnx._types import CODES, import_onnx

DEFINED = (
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CenterCropPad",
    "GeGLU",
    "GroupNormalization",
    "HammingWindow",
    "HannWindow",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
)
_STATIC = {"AffineGrid": 1, "BlackmanWindow": 0, "CenterCropPad": 1, "HammingWindow": 0, "HannWindow": 0}


@lru_cache(maxsize=256)
def _program(
    name: str,
    opset: int,
    attributes: tuple[tuple[str, Any], ...],
    types: tuple[tuple[int, tuple[int, ...]] | None, ...],
    wanted: tuple[bool, ...],
) -> Program:
    """The definition for inputs of these dtypes and shapes."""
    onnx = import_onnx()
    helper, schema = onnx.helper, onnx.defs.get_schema(name, opset)
    inputs = [f"input {i}" if given else "" for i, given in enumerate(types)]
    outputs = [f"output {i}" * is_wanted for i, is_wanted in enumerate(wanted)]
    node = helper.make_node(name, inputs, outputs, **dict(attributes))
    node.attribute.extend(
        declared.default_value
        for key, declared in schema.attributes.items()
        if declared.default_value.name and key not in dict(attributes)
    )
    declared = [helper.make_tensor_type_proto(*given) if given else onnx.TypeProto() for given in types]
    if schema.has_context_dependent_function:
        version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
        serialized = [proto.SerializeToString() for proto in declared]
        body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), serialized)
    else:
        body = schema.get_function_with_opset_version(max(v for v in schema.function_opset_versions if v <= opset))
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise FormatError(f"{name} is not defined for the attributes {dict(attributes)} and these inputs")
    function.domain = node.domain = "definition"
    ends = ([helper.make_empty_tensor_value_info(end) for end in names if end] for names in (inputs, outputs))
    imports = [*function.opset_import, helper.make_opsetid(node.domain, 1)]
    model = helper.make_model(helper.make_graph([node], name, *ends), functions=[function], opset_imports=imports)
    graph = import_onnx("onnx.inliner").inline_local_functions(model).graph
    if lacking := sorted({inner.op_type for inner in graph.node} - set(OPERATORS)):
        raise FormatError(f"this release of onnx defines {name} by operators that are not supported: {lacking}")
    return Program.of(graph, max(entry.version for entry in function.opset_import))


def _register(name: str) -> None:
    def run(*operands: Value, context: Context, **attributes: Any) -> Value:
        # The definition folds its own shapes, so it takes the static input as an array.
        values = [context.inputs[i] if i == _STATIC.get(name) else x for i, x in enumerate(operands)]
        program = _program(
            name,
            context.opset,
            tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in attributes.items()),
            tuple(None if x is None else (CODES[np.dtype(x.dtype)], x.shape) for x in values),
            tuple(map(bool, context.outputs)),
        )
        results = program.run({f"input {i}": x for i, x in enumerate(values)}, Mode(context.training, context.floats))
        return tuple(results.get(f"output {i}") for i in range(len(context.outputs)))

    inputs = (*["data"] * _STATIC[name], "size") if name in _STATIC else ()
    OPERATORS[name] = Operator(run, inputs, True, frozenset({"context"}), frozenset({"size"}), False, 1)


for _name in DEFINED:
    _register(_name)
