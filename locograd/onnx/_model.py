"""`load`, the entry point of importing: `_file` parses, `_roles` and `_pytorch` pick weights, `_program` runs."""

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from locograd._base.dtypes import BOOL, FLOATS, DType
from locograd._base.errors import ArgumentError, FormatError, ShapeError, UnsupportedTypeError
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._module import Module
from locograd.nn._parameter import Parameter
from locograd.onnx import _file
from locograd.onnx._program import Mode, Program
from locograd.onnx._pytorch import Original, recover
from locograd.onnx._registry import Value
from locograd.onnx._rewriting import join_log_softmax
from locograd.onnx._roles import Role, Roles, infer_roles, split_copies, split_statistics, stated_roles
from locograd.onnx._support import check_support, opset_of
from locograd.onnx._types import DTYPES, Known, Proto
from locograd.onnx._untrainable import Faults


class _Input(NamedTuple):
    """An input of the graph, as the file declares it."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # an axis of any length has a name
    is_sequence: bool

    @classmethod
    def of(cls, value: Proto) -> "_Input":
        is_sequence = value.type.HasField("sequence_type")
        declared = (value.type.sequence_type.elem_type if is_sequence else value.type).tensor_type
        if not declared.elem_type:
            raise FormatError(f"input {value.name!r} has no dtype")
        shape = tuple(axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?" for axis in declared.shape.dim)
        return cls(value.name, DTYPES[declared.elem_type], shape if declared.HasField("shape") else None, is_sequence)

    def check(self, value: Value) -> None:
        if value.dtype in FLOATS and self.dtype not in FLOATS:
            raise UnsupportedTypeError(f"input {self.name!r} is {self.dtype}, not {value.dtype}; use astype")
        if self.shape is None or self.is_sequence:
            return
        fits = [isinstance(own, str) or own == length for own, length in zip(self.shape, value.shape, strict=False)]
        if value.ndim != len(self.shape) or not all(fits):
            only_batch = value.ndim == len(self.shape) and all(fits[1:])
            advice = "; for other batch sizes, export the model with a dynamic first axis" * only_batch
            raise ShapeError(f"input {self.name!r} has shape {self.shape} in the file, not {value.shape}{advice}")


class OnnxModel(Module):
    """A module that runs an ONNX graph. Its parameters and buffers have the names of the file's initialisers."""

    def __init__(
        self, path: Path, program: Program, inputs: list[_Input], arrays: dict[str, Known], state: Roles, faults: Faults
    ) -> None:
        self._path, self._faults = path, faults
        self._program, self._inputs = program, inputs
        self.input_names, self.output_names = tuple(value.name for value in inputs), tuple(program.outputs)
        self._stored: dict[str, tuple[str, DType]] = {}  # by initialiser: its attribute, and its dtype in the file
        for name in list(arrays):
            value = arrays.pop(name)  # one at a time, so that the weights are never held twice
            if name not in state:
                program.constants[name] = value
                continue
            attribute = name.strip(".")
            while not attribute or hasattr(self, attribute):
                attribute += "_"
            self._stored[name] = attribute, value.dtype
            if state[name] == "buffer":
                self.register_buffer(attribute, value)
            else:
                setattr(self, attribute, Parameter(value, state[name] == "parameter", dtype=value.dtype))
        self._updates = {name: new for name, new in _updated_statistics(program).items() if name in self._stored}
        self._never_half = tuple(self._stored[name][0] for name in self._updates)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        state = {name: getattr(self, attribute) for name, (attribute, _) in self._stored.items()}
        floats = {
            own: state[name].dtype
            for name, (_, own) in self._stored.items()
            if state[name].dtype != own and name not in self._updates
        }
        mode, program = Mode(self.training, floats), self._program
        given = dict(zip(self.input_names, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(self._inputs) or set(given) != set(self.input_names):
            listed = ", ".join([f"{len(inputs)} in order", *named])
            raise ArgumentError(f"the model's inputs are {', '.join(self.input_names)}, but it was given {listed}")
        fitted = {declared.name: self._convert_input(declared, given[declared.name], mode) for declared in self._inputs}
        values = program.run(state | self._faults.guard(self._path, state, self.training) | fitted, mode)
        for name, new in self._updates.items() if self.training else ():
            with no_grad():
                state[name].copy_(values[new])
        outputs = tuple(program.as_tensor("", values[name], mode) for name in program.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _convert_input(self, declared: _Input, value: Any, mode: Mode) -> Value:
        if declared.is_sequence:
            return [self._convert_input(declared._replace(is_sequence=False, shape=None), item, mode) for item in value]
        is_switch = declared.dtype == BOOL and declared.shape == ()
        stays_here = (is_switch or declared.name in self._program.for_shapes) and not isinstance(value, Tensor)
        value = np.asarray(value) if stays_here else Tensor(node_of(value))
        declared.check(value)
        return value.astype(declared.dtype if stays_here else mode.floats.get(declared.dtype, declared.dtype))

    def extra_repr(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.dtype}{list(value.shape or ())}" for value in self._inputs)
        return f"{inputs} -> {', '.join(self.output_names)}"


def load(
    path: str | os.PathLike[str],
    *,
    trainable: str | Iterable[str] | None = None,
    strict: bool = True,
    restore: bool = True,
) -> Module:
    """Load an ONNX file as a trainable module, which takes the graph's inputs in order or by name.

    Parameters
    ----------
    path : str or path
        External data is read from the same folder.
    trainable : str or iterable of str, optional
        Names or globs of the initialisers to train; the other weights become buffers. By default all float
        initialisers are trained, except running statistics, masks and lone numbers.
    strict : bool
        If the file shows that its exporter has lost something that training needs, `backward` raises and says
        how to export it. With False, the graph is trained as it stands. Prediction is the same either way.
    restore : bool
        With False, nothing that PyTorch's exporter left out is put back or refused, and the weights are the
        file's own, so a state that was saved from the plain graph fits.

    Returns
    -------
    nn.Module
        It gives the graph's one output, or a tuple of them, and lists `input_names` and `output_names`.

    Raises
    ------
    FormatError
        If the file is damaged, or needs operators that are not supported, all of which it then lists.
    """
    path = Path(path).expanduser()
    try:
        model = _file.parse_model(path)
        check_support(model)
        light, weights = _file.without_weights(model, path.parent)
        program = Program.of(light.graph, opset_of(model))
        join_log_softmax(program)
        names = dict.fromkeys(initializer.name for initializer in model.graph.initializer)
        inputs = [_Input.of(value) for value in model.graph.input if value.name not in names]
        initializers = {
            name: _file.array_of(weights[name], path.parent) if name in weights else program.constants.pop(name)
            for name in names
        }
    except FormatError as error:
        raise type(error)(f"cannot load {path}: {error}") from None
    original = Original.of(model.graph)
    if restore and (model.producer_name == "pytorch" or original.has_notes):
        state, faults = recover(model.graph, original, program, initializers)
    else:
        if model.producer_name == "pytorch":
            split_copies(program, initializers)
        split_statistics(program, initializers)
        state, faults = infer_roles(program, initializers, stated_roles(model.graph)), Faults()
    globs = None if trainable is None else [trainable] if isinstance(trainable, str) else list(trainable)
    if globs is not None:
        floats = [name for name, x in initializers.items() if x.dtype in FLOATS and name not in program.for_shapes]
        state = _choose_trainable(
            globs, {name: {name, *original.parameters_in.get(name, ())} for name in floats}, state
        )
    faults.select(state, globs)
    return OnnxModel(path, program, inputs, initializers, state, faults if strict else Faults())


def _choose_trainable(globs: list[str], weights: Mapping[str, set[str]], state: Roles) -> dict[str, Role]:
    """The roles if `globs` are trained. `weights` has the names by which each goes."""
    chosen: dict[str, Role] = dict.fromkeys(state, "buffer")
    for glob in globs:
        matches = [name for name, known in weights.items() if any(fnmatchcase(other, glob) for other in known)]
        if not matches:
            raise ArgumentError(f"trainable: {glob!r} matches none of the weights {', '.join(weights):.1000}")
        # "layer4.*" does not mean that layer's running statistics.
        chosen.update(dict.fromkeys([name for name in matches if state.get(name) != "buffer"] or matches, "parameter"))
    return chosen


def _updated_statistics(program: Program) -> dict[str, str]:
    """The name of the value that each running statistic has after a call."""
    firsts: dict[str, str] = {}
    for node in program.nodes:
        if node.kind == "BatchNormalization" and node.attributes.get("training_mode"):
            pairs = zip(node.inputs[3:], node.outputs[1:], strict=False)
            firsts.update((new, firsts.get(old, old)) for old, new in pairs if new)
    return {first: new for new, first in firsts.items()}
