"""`from_torch`: copies a PyTorch module's state, and captures its `forward` in each mode."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from locograd._base.dtypes import FLOATS
from locograd._base.errors import LocogradError, UnsupportedTypeError
from locograd._base.modes import ModeScope
from locograd._functions.creation import tensor, zeros
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._torch import capture, trials
from locograd._torch.capture import dtype_of
from locograd._torch.library import is_tensor, map_tensors, pytorch, tensors_in
from locograd._torch.module import Captured, TensorInput, TorchEmbedding, TorchModule, TorchSubmodule
from locograd._torch.program import Program, mapped
from locograd.nn._module import Module
from locograd.nn._parameter import Parameter

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def from_torch(module: Any, example_inputs: Any) -> Module:
    """A trainable copy of a PyTorch module, with the same `state_dict` keys. It needs the extra ``torch``.

    `forward` is captured by ``torch.export``, in train mode and in eval mode, so its Python does not run again.
    The batch size is free, and so is any other length that `forward` does not fix. `module` is left as it was.

    Parameters
    ----------
    module : torch.nn.Module
    example_inputs : tensor, tuple or dict
        Arguments for `forward`: one, several in order, or several by name. Tensors may be PyTorch's, NumPy's or
        locograd's, and small. Later calls take the same arguments, with the same value for any that is not a tensor.

    Returns
    -------
    nn.Module
        It returns what `module` does, with plain dicts in place of a library's output classes.

    Raises
    ------
    TypeError
        If the module has a backward of its own, or operators that are not supported, all of which it then names.
    """
    torch = pytorch()
    if not isinstance(module, torch.nn.Module):
        raise UnsupportedTypeError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")

    def as_example(x: Any) -> Any:
        x = torch.from_dlpack(tensor(x).detach()) if isinstance(x, np.ndarray | Tensor) else x
        return x.detach().clone() if is_tensor(x) else x  # one tensor given twice would be one input

    given = mapped(as_example, example_inputs)
    inputs: _Inputs = ((), given) if isinstance(given, dict) else (given if isinstance(given, tuple) else (given,), {})
    submodules = dict(module.named_modules(remove_duplicate=False))
    before, result, modes = _mode(submodules), TorchModule(type(module).__name__), {}
    programs: dict[frozenset[str], Program] = {}
    _copy_state(module, result, {})

    def capture_mode() -> frozenset[str]:
        if (mode := _mode(submodules)) not in programs:
            with torch.enable_grad():
                programs[mode] = _capture(module, inputs, dict(result._named_tensors()))
        return mode

    try:
        for training in (True, False):
            trials.train(module, training)
            modes[training] = capture_mode()
    finally:
        module.train("" in before)
        for path, each in submodules.items():
            each.training = path in before
    capture_mode()

    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"input {i}" for i in range(len(names), len(inputs[0]))]
    named = dict(zip(names, inputs[0], strict=False)) | inputs[1]
    examples = mapped(lambda x: TensorInput(dtype_of(x.dtype)) if is_tensor(x) else x, named)
    dtypes = {name: value.dtype for name, value in result.named_parameters() if value.dtype in FLOATS}
    result._captured = Captured(programs, modes, list(submodules), names, examples, dtypes)
    return result


def _mode(submodules: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(path for path, each in submodules.items() if each.training)


def _capture(module: Any, inputs: _Inputs, state: Mapping[str, Tensor]) -> Program:
    """A length of one would be fixed, so a batch of one row is doubled if the module allows that."""

    def program_for(examples: _Inputs) -> Program:
        trials.refuse_what_is_lost(module, examples)
        with trials.restoring(module):
            program = capture.program_of(exported := capture.export(module, *examples), module)
        program.conditions += trials.conditions_for_length_one(module, examples, exported, program)
        # An option that a rule refuses should show now, and not at the first step.
        with ModeScope((STREAM, "position", STREAM.position)):
            program.run([zeros(tuple(x.shape), dtype_of(x.dtype)) for x in tensors_in(examples)], state, {})
        return program

    shapes = [tuple(x.shape) for x in tensors_in(inputs)]
    if {shape[0] for shape in shapes if shape} == {1}:
        with suppress(LocogradError, RuntimeError, ValueError, AssertionError, IndexError):
            doubled = map_tensors(lambda x: pytorch().cat([x, x]) if x.ndim else x, inputs)
            program = program_for(doubled)
            if not module.training:  # BatchNorm cannot train on one row
                program.check_shapes(shapes)
            return program
    return program_for(inputs)


def _copy_state(source: Any, target: Module, copies: dict[int, Any]) -> None:
    """What is shared in `source` is shared in `target`."""
    target.training, unsaved = source.training, source._non_persistent_buffers_set
    for name, value in source.named_parameters(recurse=False, remove_duplicate=False):
        if id(value) not in copies:
            values = tensor(value.detach().cpu())
            copies[id(value)] = Parameter(values, value.requires_grad, dtype=values.dtype)
        setattr(target, name, copies[id(value)])
    for name, value in source.named_buffers(recurse=False, remove_duplicate=False):
        target.register_buffer(name, tensor(value.detach().cpu()), name not in unsaved)
        vars(target)[name] = copies.setdefault(id(value), getattr(target, name))
    target._never_half = target._buffer_names  # running statistics, or a rotary embedding's frequencies
    for name, child in source._modules.items():
        if child is not None:
            if id(child) not in copies:
                kind = TorchEmbedding if isinstance(child, pytorch().nn.Embedding) else TorchSubmodule
                copies[id(child)] = kind(type(child).__name__)
                _copy_state(child, copies[id(child)], copies)
            setattr(target, name, copies[id(child)])
