"""Parses and validates an ONNX file. Every size that it claims is checked before memory is allocated."""

import os
from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from locograd._base.dtypes import HALVES
from locograd._base.errors import FormatError, MissingDataError
from locograd._io.common.nesting import MAX_DEPTH
from locograd.onnx._types import DTYPES, Known, Proto, import_onnx

_LARGEST_FILE = 2 << 30  # the limit of protocol buffers
_LARGEST_CHECKED = 1024  # elements of an initialiser that the checks see: it may be a shape
_LARGEST_INLINED = 16 << 20  # bytes that calls of functions may add to a graph, beyond 100 times their own size


class _ExternalData(NamedTuple):
    """The bytes of a tensor that is stored in another file."""

    path: Path
    offset: int
    length: int


def parse_model(path: Path) -> Proto:
    """The model, whose tensors hold what they say they hold. External data has not been read."""
    onnx = import_onnx()
    if not path.is_file():
        raise MissingDataError(f"{path} is not a file")
    if path.stat().st_size > _LARGEST_FILE:
        raise FormatError("an ONNX file has at most 2 GiB, with larger weights in files of their own")
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except (import_onnx("google.protobuf.message").DecodeError, UnicodeError) as error:
        raise FormatError(
            f"it is cut short, no ONNX file, or nested deeper than the limit of {MAX_DEPTH} levels ({error})"
        ) from None
    if not model.graph.output or not model.opset_import:
        raise FormatError("it has no outputs or names no operator set, so it is cut short, or no ONNX model")
    _check_text(model)
    claimed = Counter[Path]()
    for tensor in _tensors(model):
        if external := _check_tensor(tensor, path.parent):
            claimed[external.path] += external.length
    for source, total in claimed.items():
        if total > source.stat().st_size:
            raise FormatError(f"its tensors claim {total:,} bytes of {source.name}, of {source.stat().st_size:,}")
    return model


def graphs(graph: Proto) -> Iterator[Proto]:
    """A graph, or a function, and the branches and bodies within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*[attribute.g] * attribute.HasField("g"), *attribute.graphs):
                yield from graphs(inner)


def _messages(message: Proto) -> Iterator[Proto]:
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            for inner in value if hasattr(value, "__len__") else [value] * message.HasField(field.name):
                yield from _messages(inner)


def _tensors(model: Proto) -> list[Proto]:
    return [message for message in _messages(model) if message.DESCRIPTOR.name == "TensorProto"]


def _check_text(model: Proto) -> None:
    """Refuses a name that is not UTF-8, which the parser hands over as bytes."""
    for message in _messages(model):
        for field in message.DESCRIPTOR.fields:
            if field.type == field.TYPE_STRING:
                value = getattr(message, field.name)
                if not all(isinstance(text, str) for text in ([value] if isinstance(value, str | bytes) else value)):
                    raise FormatError(f"the {field.name} of a {message.DESCRIPTOR.name} is not text: {value!r:.80}")


def _check_tensor(tensor: Proto, folder: Path) -> _ExternalData | None:
    """Checks that a tensor has as much data as its shape needs. Returns where that lies, if in another file."""
    shape = tuple(tensor.dims)
    if len(shape) > 32 or min(shape, default=0) < 0 or prod(filter(None, shape)) >= 1 << 56:
        raise FormatError(
            f"tensor {tensor.name!r} has the impossible shape {shape!r:.200}; the limits are 32 axes and 2**56 values"
        )
    if tensor.data_type not in DTYPES:
        return None  # it is reported with all else that is unsupported, and never read
    dtype = DTYPES[tensor.data_type]
    wanted, unit, external = prod(shape) * dtype.itemsize, "bytes", None
    if tensor.data_location == tensor.EXTERNAL:
        external = _locate_data(tensor, folder, wanted)
        held = max(0, min(external.length, external.path.stat().st_size - external.offset))
    elif tensor.HasField("raw_data"):
        held = len(tensor.raw_data)
    else:
        wanted, unit = prod(shape), "values"
        held = len(getattr(tensor, import_onnx().helper.tensor_dtype_to_field(tensor.data_type)))
    if held != wanted or tensor.HasField("segment"):
        holder = external.path.name if external else "the file"
        raise FormatError(
            f"tensor {tensor.name!r}, {dtype} of shape {shape}, needs {wanted:,} {unit}, but {holder} has {held:,}"
        )
    return external


def _locate_data(tensor: Proto, folder: Path, size: int) -> _ExternalData:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, about = entries.get("location", ""), f"the data of tensor {tensor.name!r}"
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        path = Path(os.path.realpath(folder / location))
        is_inside = not os.path.isabs(location) and path.is_relative_to(os.path.realpath(folder))
        is_file = is_inside and path.is_file()
    except (ValueError, OSError) as error:
        raise FormatError(f"{about} has the unusable address {entries}: {error}") from None
    if not is_inside:
        raise FormatError(
            f"{about} is in {location!r}, which is or links to a place outside the model's folder; "
            "copy the model and its data into one folder"
        )
    if not is_file:
        raise FormatError(f"{about} is in {location!r}, which is no file in the model's folder")
    if offset < 0 or length != size:
        raise FormatError(f"{about} needs {size:,} bytes, but is said to be {length:,} from offset {offset:,}")
    return _ExternalData(path, offset, length)


def array_of(tensor: Proto, folder: Path | None = None) -> Known:
    """The value of a tensor that `parse_model` has checked. External data needs the model's `folder`."""
    dtype, shape = DTYPES[tensor.data_type], tuple(tensor.dims)
    if tensor.data_location != tensor.EXTERNAL:
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
        # A half type's field holds its bits, which `to_array` before onnx 1.19 gives as integers for bfloat16.
        if dtype in HALVES:
            return np.array(tensor.int32_data).astype(np.uint16).view(dtype).reshape(shape)
        try:
            return np.asarray(import_onnx().numpy_helper.to_array(tensor), dtype).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise FormatError(f"tensor {tensor.name!r} holds no {dtype} values: {error}") from None
    assert folder is not None
    external = _locate_data(tensor, folder, prod(shape) * dtype.itemsize)
    return np.fromfile(external.path, np.uint8, external.length, offset=external.offset).view(dtype).reshape(shape)


def without_weights(model: Proto, folder: Path) -> tuple[Proto, dict[str, Proto]]:
    """The model with its functions inlined and its large initialisers declared as inputs, and those initialisers.

    ONNX's own checks, which it must pass, then neither copy the weights nor look for other files.
    """
    onnx, graph = import_onnx(), model.graph
    names = Counter(tensor.name for tensor in graph.initializer)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise FormatError(f"several initialisers are named {repeated[0]!r}")
    weights = {tensor.name: tensor for tensor in graph.initializer if prod(tensor.dims) > _LARGEST_CHECKED}
    small = [tensor for tensor in graph.initializer if tensor.name not in weights]
    declared = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer]
    inputs = [value for value in graph.input if value.name not in names] + declared
    light = onnx.ModelProto(
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.helper.make_graph(graph.node, graph.name or "graph", inputs, graph.output, small),
    )
    for tensor in _tensors(light):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = array_of(tensor, folder).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    # The checker wants every input and output to state its axes, which runtimes do not.
    types = [value.type for value in (*light.graph.input, *light.graph.output)]
    ends = [declared.tensor_type for declared in types if declared.HasField("tensor_type")]
    unstated = [end for end in ends if not end.HasField("shape")]
    for end in unstated:
        end.shape.SetInParent()
    _run_onnx_check(onnx.checker.check_model, light)
    for end in unstated:
        end.ClearField("shape")
    if light.functions:
        _check_inlined_size(light)
        light = _run_onnx_check(import_onnx("onnx.inliner").inline_local_functions, light)
    # Exporters often declare the shapes that their example had, so only inputs and weights are taken at their word.
    for inner in graphs(light.graph):
        del inner.value_info[:]
        for output in inner.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    _run_onnx_check(onnx.shape_inference.infer_shapes, light, check_type=True, strict_mode=True)
    return light, weights


def _check_inlined_size(model: Proto) -> None:
    """Refuses functions that explode when inlined: thirty that each call the next twice make a billion nodes."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def added_to(outer: Proto, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise FormatError(
                f"its functions call themselves, or each other deeper than the limit of {MAX_DEPTH} levels"
            )
        calls = [(node.domain, node.op_type, node.overload) for graph in graphs(outer) for node in graph.node]
        for call in calls:
            if call in functions and call not in sizes:
                sizes[call] = functions[call].ByteSize() + added_to(functions[call], depth + 1)
        return sum(sizes.get(call, 0) for call in calls)

    added = added_to(model.graph, 0)
    if added > _LARGEST_INLINED + 100 * sum(function.ByteSize() for function in model.functions):
        raise FormatError(
            f"its functions, written out at each call, would take {added:,} bytes; "
            f"the limit is {_LARGEST_INLINED >> 20} MiB and 100 times their size"
        )


def _run_onnx_check(check: Any, model: Proto, **options: bool) -> Proto:
    onnx = import_onnx()
    try:
        return check(model, **options)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        raise FormatError(f"the graph is inconsistent: {str(error).strip().splitlines()[0]:.500}") from None
