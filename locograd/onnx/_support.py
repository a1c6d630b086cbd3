"""Lists, in one error, every operator, attribute and dtype that a model needs and the loader lacks."""

from collections.abc import Iterator

from locograd._base.errors import FormatError
from locograd.onnx._file import graphs
from locograd.onnx._operators import DEFINED, OPERATORS
from locograd.onnx._types import DTYPES, Proto, import_onnx

STANDARD = ("", "ai.onnx")
_TYPE_ATTRIBUTES = ("to", "dtype")


class UnsupportedModelError(FormatError, NotImplementedError):
    """A valid file that needs a part of ONNX that is not implemented."""


def opset_of(model: Proto) -> int:
    return max((int(entry.version) for entry in model.opset_import if entry.domain in STANDARD), default=0)


def check_support(model: Proto) -> None:
    opset, newest = opset_of(model), import_onnx().defs.onnx_opset_version()
    if opset > newest:
        raise UnsupportedModelError(f"it has opset {opset}, and the onnx package knows them up to {newest}; upgrade it")
    own = {(function.domain, function.name) for function in model.functions}
    lacking = set[str]()
    for graph in (inner for outer in (model.graph, *model.functions) for inner in graphs(outer)):
        if hasattr(graph, "initializer"):
            lacking.update(_check_declarations(graph))
        for node in graph.node:
            lacking.update(_check_attributes(node))
            if (node.domain, node.op_type) not in own:
                lacking.update(_check_node(node, opset))
    if lacking:
        raise UnsupportedModelError(f"it needs what is not supported: {', '.join(sorted(lacking))}")


def _check_node(node: Proto, opset: int) -> Iterator[str]:
    name = node.op_type
    if node.domain not in STANDARD:
        yield f"{node.domain}.{name}"
    elif name not in OPERATORS:
        yield name
    elif opset < (found := OPERATORS[name]).since:
        yield f"{name} of opset {opset}"
    elif name not in DEFINED:
        yield from (f"{name}'s attribute {a.name}" for a in node.attribute if a.name not in found.attributes)
        if not found.variadic and any(node.input[len(found.inputs) :]):
            yield f"{name} with {len(node.input)} inputs"


def _check_attributes(node: Proto) -> Iterator[str]:
    for attribute in node.attribute:
        for tensor in (*[attribute.t] * attribute.HasField("t"), *attribute.tensors):
            yield from _check_dtype(tensor.data_type)
        if attribute.name in _TYPE_ATTRIBUTES and node.domain in STANDARD and not attribute.ref_attr_name:
            yield from _check_dtype(attribute.i)


def _check_declarations(graph: Proto) -> Iterator[str]:
    if graph.sparse_initializer:
        yield "sparse initialisers"
    for tensor in graph.initializer:
        yield from _check_dtype(tensor.data_type)
    for value in (*graph.input, *graph.output):
        declared = value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
        kind = declared.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            yield f"{kind.removesuffix('_type')} values"
        elif declared.tensor_type.elem_type:
            yield from _check_dtype(declared.tensor_type.elem_type)


def _check_dtype(code: int) -> Iterator[str]:
    if code not in DTYPES:
        types = import_onnx().TensorProto.DataType
        yield f"dtype {types.Name(code).lower()}" if code in types.values() else f"dtype number {code}"
