"""`export`, which records a module on placeholders at several batch sizes."""

import os
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from locograd._autodiff.tracing import PlaceholderError
from locograd._base.chunks import as_axis
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._base.modes import call_then_undo
from locograd._graph import Node, topological
from locograd._graph.node import next_serial
from locograd._tensor.compute import compute
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.pytrees import tree_leaves
from locograd.nn._module import Module
from locograd.nn._parameter import Parameter
from locograd.onnx._export.batching import generalise
from locograd.onnx._export.builder import ExportError, GraphBuilder, NodeSpec, Port, new_placeholder
from locograd.onnx._export.writing import write
from locograd.onnx._roles import Role
from locograd.onnx._types import Known, import_onnx

_LARGEST_UNCHUNKED = 32 << 20  # bytes; larger values may be chunked, and then recorded with other ops
_LARGEST_BATCH = 4099


class _Recording(NamedTuple):
    """One call of the module. Nodes with a serial number below `begun` existed before it."""

    inputs: list[Node]
    outputs: list[Node]
    begun: int


def _trace_forward(module: Module, inputs: Sequence[Node]) -> list[Node]:
    """The outputs in eval mode. Whatever `forward` assigns is undone, since it would keep the placeholders."""
    before = [(inner, dict(vars(inner))) for inner in module.modules()]
    state = [(name, tensor, tensor._node) for name, tensor in module._named_tensors()]

    def record() -> list[Node]:
        module.eval()
        with no_grad():
            outputs = [node_of(value) for value in tree_leaves(module(*map(Tensor, inputs)))]
        now = dict(module._named_tensors())
        if changed := [name for name, _, node in state if name not in now or now[name]._node is not node]:
            raise ExportError(f"export: forward changes {', '.join(changed)} in eval mode, and ONNX keeps no state")
        return outputs

    def restore() -> None:
        for _, tensor, node in state:
            tensor._node = node
        for inner, attributes in before:
            vars(inner).clear()
            vars(inner).update(attributes)

    return call_then_undo(restore, record)


def _record_at(module: Module, examples: Sequence[Node], axes: Sequence[int | None], batch: int | None) -> _Recording:
    begun = next_serial()
    inputs = [
        new_placeholder([batch if batch and axis == own else length for axis, length in enumerate(x.shape)], x.dtype)
        for x, own in zip(examples, axes, strict=True)
    ]
    try:
        outputs = _trace_forward(module, inputs)
    except PlaceholderError as error:
        raise ExportError(
            "export: forward computes a value that depends on its inputs (by item(), bool(), a mask as an index or "
            "the like), which would be frozen into the file; use lg.where"
        ) from error
    except ShapeError as error:
        if batch:
            error.add_note(
                f"export tried a batch of {batch}; if the model's is fixed, or on another axis, set batch_axis"
            )
        raise
    if not outputs:
        raise ExportError("export: forward gives no tensor")
    recorded = topological(outputs, lambda node: node.inputs if node.serial > begun else ())
    if any(node.dtype.kind == "c" for node in (*inputs, *recorded)):
        raise ExportError("export: forward uses complex values, for which ONNX has no arithmetic")
    return _Recording(inputs, outputs, begun)


def _batch_axes(examples: Sequence[Node], given: int | Sequence[int | None] | None) -> list[int | None]:
    axes = list(given) if isinstance(given, Sequence) else [given if x.ndim else None for x in examples]
    if len(axes) != len(examples):
        raise ArgumentError(f"export: batch_axis has {len(axes)} entries for {len(examples)} inputs")
    axes = [None if axis is None else as_axis(axis, x.ndim) for axis, x in zip(axes, examples, strict=True)]
    if len({x.shape[axis] for axis, x in zip(axes, examples, strict=True) if axis is not None}) > 1:
        raise ShapeError(
            f"export: inputs of shapes {[x.shape for x in examples]} differ along their batch axes {axes}; "
            "give batch_axis an entry for each input, with None for those that have no batch"
        )
    return axes


def _probe_batch_sizes(example: _Recording, batch: int) -> list[int]:
    """Batch sizes that no other length equals. A large one shows up a limit such as ``x[:100]``."""
    nodes = topological(example.outputs, lambda node: node.inputs if node.serial > example.begun else ())
    lengths = {length for node in nodes for length in node.shape}
    row = max(node.spec.nbytes for node in (*nodes, *example.inputs) if node.serial > example.begun) // max(batch, 1)
    small = list(islice((size for size in count(11) if size not in lengths), 4))
    large = min(_LARGEST_UNCHUNKED // max(row, 1), _LARGEST_BATCH)
    return small + [size for size in range(large, large + 8) if size > small[-1] and size not in lengths][:1]


def _names(given: Sequence[str] | None, stem: str, count: int, taken: Sequence[str]) -> list[str]:
    names = [stem + f"_{i}" * (count > 1) for i in range(count)] if given is None else list(given)
    if len(names) != count or len(set(names) - {"", *taken}) != count or any(name[0] == "/" for name in names):
        raise ArgumentError(f"export: {stem}_names must be {count} names that nothing else has, not {names}")
    return names


def _port(name: str, nodes: Sequence[Node], sizes: Sequence[int]) -> Port:
    axes = zip(*(node.shape for node in nodes), strict=True)
    shape = [seen[0] if len(set(seen)) == 1 else "batch" if list(seen) == sizes else None for seen in axes]
    return Port(name, nodes[0].dtype, shape)


def _role(tensor: Tensor) -> Role:
    return "buffer" if not isinstance(tensor, Parameter) else "parameter" if tensor.requires_grad else "frozen"


def export(
    module: Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    batch_axis: int | Sequence[int | None] | None = 0,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Export a module, in eval mode, to an ONNX file that takes any batch size.

    Parameters
    ----------
    module : nn.Module
        Its `forward` is called a few times, on tensors without values.
    example_inputs : array_like, or a tuple of them
        Only their shapes and dtypes are used.
    path : str or path
        Weights of over 1 GiB go into a second file, whose name adds ``.data``.
    batch_axis : int, None, or one of those for each input
        The axis that may have any length. With None, the file takes only the example's shape.
    input_names, output_names : sequence of str, optional
        By default ``input``, or ``input_0``, ``input_1``, ... if there are several; and likewise ``output``.

    Raises
    ------
    NotImplementedError
        If the module uses ops that ONNX lacks. All are named, with the lines that recorded them.

    Examples
    --------
    >>> lg.onnx.export(lg.nn.Linear(4, 2), np.ones((1, 4), "float32"), "linear.onnx")
    >>> lg.onnx.load("linear.onnx")(np.ones((8, 4))).shape
    (8, 2)
    """
    import_onnx()
    if not isinstance(module, Module):
        raise UnsupportedTypeError(f"export takes an nn.Module, not a {type(module).__name__}")
    several = isinstance(example_inputs, tuple) or (
        isinstance(example_inputs, list) and all(hasattr(x, "shape") for x in example_inputs)
    )
    examples = [node_of(x) for x in (example_inputs if several else [example_inputs])]
    axes = _batch_axes(examples, batch_axis)
    batched = [(position, axis) for position, axis in enumerate(axes) if axis is not None]
    recordings, sizes = [_record_at(module, examples, axes, None)], []
    if batched:
        sizes = _probe_batch_sizes(recordings[0], examples[batched[0][0]].shape[batched[0][1]])
        recordings = [_record_at(module, examples, axes, size) for size in sizes]
    if len({tuple((node.dtype, node.ndim) for node in recording.outputs) for recording in recordings}) > 1:
        raise ExportError("export: the number of outputs, or of their axes, changes with the batch size")

    state = dict(module._named_tensors())
    sources = _names(input_names, "input", len(examples), list(state))
    results = _names(output_names, "output", len(recordings[0].outputs), [*state, *sources])
    graphs, fetched = [], dict[Node, Known]()
    for inputs, outputs, begun in recordings:
        named = {tensor._node: name for name, tensor in reversed(state.items())}
        graphs.append(graph := GraphBuilder(named | dict(zip(inputs, sources, strict=True)), begun, fetched))
        with no_grad():
            for name, node in zip(results, outputs, strict=True):
                graph.onnx_nodes.append(NodeSpec("Identity", (graph.name(node),), (name,), {}))
                graph.made_by[name] = name
        needed = graph.finish(results)
    if batched:
        generalise(graphs, sizes, sources[batched[0][0]], batched[0][1])
        graphs[0].finish(results)

    used = {name: tensor for name, tensor in state.items() if name in needed}
    weights: dict[str, tuple[Known, Role]] = {
        name: (value, _role(tensor))
        for (name, tensor), value in zip(used.items(), compute(*used.values()), strict=True)
    }
    entries = [_port(name, [one.inputs[i] for one in recordings], sizes) for i, name in enumerate(sources)]
    exits = [_port(name, [one.outputs[i] for one in recordings], sizes) for i, name in enumerate(results)]
    write(Path(path).expanduser(), graphs[0], entries, exits, weights)
