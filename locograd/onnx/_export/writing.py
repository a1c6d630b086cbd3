"""Serialises a built graph and its weights to an ONNX file, atomically."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from locograd._base.version import __version__
from locograd._io.common.atomic import atomic_write, make_folders
from locograd.onnx._export.builder import OPSET, GraphBuilder, NodeSpec, Port, Subgraph
from locograd.onnx._roles import ROLE_NOTE, Role
from locograd.onnx._types import CODES, Known, Proto, import_onnx

_IR_VERSION = 8
_LARGEST_INLINE = 1 << 30  # bytes of weights; a file of protocol buffers ends at twice that


def _value_infos(ports: Sequence[Port]) -> list[Proto]:
    return [import_onnx().helper.make_tensor_value_info(name, CODES[dtype], shape) for name, dtype, shape in ports]


def _tensor(value: Known) -> Proto:
    """Like `numpy_helper.from_array`, which lacks bfloat16 before onnx 1.19."""
    return import_onnx().TensorProto(data_type=CODES[value.dtype], dims=value.shape, raw_data=value.tobytes())


def _nodes(specs: Sequence[NodeSpec], renamed: dict[str, str], keep: set[str]) -> list[Proto]:
    """The nodes as protocol buffers. An Identity is left out unless its output is in `keep`."""
    helper, nodes = import_onnx().helper, []
    for kind, inputs, outputs, attributes in specs:
        sources = [renamed.get(name, name) for name in inputs]
        if kind == "Identity" and outputs[0] not in keep:
            renamed[outputs[0]] = sources[0]
            continue
        given = {key: _attribute(value, renamed) for key, value in attributes.items()}
        nodes.append(helper.make_node(kind, sources, outputs, outputs[0], **given))
    return nodes


def _attribute(value: Any, renamed: dict[str, str]) -> Any:
    if not isinstance(value, Subgraph):
        return value
    nodes = _nodes(value.onnx_nodes, renamed, {port.name for port in value.outputs})
    return import_onnx().helper.make_graph(nodes, "body", _value_infos(value.inputs), _value_infos(value.outputs))


def write(
    path: Path,
    built: GraphBuilder,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    weights: Mapping[str, tuple[Known, Role]],
) -> None:
    onnx = import_onnx()
    nodes, renamed, firsts = [], {}, dict[tuple[object, ...], str]()
    for name, value in built.constants.items():
        renamed[name] = firsts.setdefault((value.dtype, value.shape, value.tobytes()), name)
        if renamed[name] == name:
            nodes.append(onnx.helper.make_node("Constant", [], [name], value=_tensor(value)))
    nodes += _nodes(built.onnx_nodes, renamed, {port.name for port in outputs})
    graph = onnx.helper.make_graph(nodes, "model", _value_infos(inputs), _value_infos(outputs))
    model = onnx.helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="locograd",
        producer_version=__version__,
    )
    _store(path, model, weights)


def _store(path: Path, model: Proto, weights: Mapping[str, tuple[Known, Role]]) -> None:
    is_large = sum(value.nbytes for value, _ in weights.values()) > _LARGEST_INLINE
    data_path = path.with_name(f"{path.name}.data")
    make_folders(path.parent)
    with ExitStack() as stack:  # the data takes its place before the model that refers to it
        model_draft = stack.enter_context(atomic_write(path))
        data = stack.enter_context(stack.enter_context(atomic_write(data_path)).open("wb")) if is_large else None
        for name, (value, role) in weights.items():
            tensor = model.graph.initializer.add(
                name=name, data_type=CODES[value.dtype], dims=value.shape, doc_string=ROLE_NOTE + role
            )
            if data is None:
                tensor.raw_data = value.tobytes()
                continue
            tensor.data_location = tensor.EXTERNAL
            for key, entry in {"location": data_path.name, "offset": data.tell(), "length": value.nbytes}.items():
                tensor.external_data.add(key=key, value=str(entry))
            data.write(value.tobytes())
        model_draft.write_bytes(model.SerializeToString())
