"""The modules that `from_torch` gives: one that runs the captured programs, and others that only hold its state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from locograd._base.dtypes import BOOL, HALVES, INEXACT, DType
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor, node_of
from locograd._torch.program import Program
from locograd.nn import Embedding, Module

_IN_PYTORCH = "Do that in PyTorch, before from_torch"


@dataclass(frozen=True)
class TensorInput:
    """Stands for a tensor among the example inputs."""

    dtype: DType


class Captured(NamedTuple):
    """What is known of a PyTorch module. A *mode* is the set of its submodules that are training."""

    programs: dict[frozenset[str], Program]
    modes: dict[bool, frozenset[str]]  # as its own `train` leaves it
    paths: list[str]  # of its submodules
    parameters: list[str]  # of `forward`, that can be given in order
    examples: dict[str, Any]  # by parameter
    dtypes: dict[str, DType]  # of its floating-point parameters


class TorchSubmodule(Module):
    """Holds the parameters and buffers of a module within an imported one."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise UnsupportedTypeError(f"this {self._kind} runs only as part of the imported module; import it by itself")

    def _refuse_hook(self, hook: Any) -> NoReturn:
        raise UnsupportedTypeError(f"a hook on this {self._kind} would never be called. {_IN_PYTORCH}")

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook

    def __getitem__(self, key: int | str) -> Module:
        """As in a container."""
        return list(self._children().values())[key] if isinstance(key, int) else self._children()[key]

    def extra_repr(self) -> str:
        return self._kind


class TorchEmbedding(TorchSubmodule, Embedding):
    """Mixed precision leaves an embedding's weight as it is."""


class TorchModule(TorchSubmodule):
    """A module that was imported from PyTorch."""

    _captured: Captured
    register_forward_hook = Module.register_forward_hook  # type: ignore[assignment]
    register_forward_pre_hook = Module.register_forward_pre_hook  # type: ignore[assignment]
    register_full_backward_hook = Module.register_full_backward_hook  # type: ignore[assignment]
    register_full_backward_pre_hook = Module.register_full_backward_pre_hook  # type: ignore[assignment]

    def train(self, mode: bool = True) -> Self:
        for path, module in self._tree():
            module.training = path in self._captured.modes[bool(mode)]
        return self

    def forward(self, *inputs: Any, **options: Any) -> Any:
        captured, program, state = self._captured, self._program(), dict(self._named_tensors())
        given = dict(zip(captured.parameters, inputs, strict=False))
        if len(given) < len(inputs) or given.keys() & options or {*given, *options} != set(captured.examples):
            listed = ", ".join([f"{len(inputs)} in order", *options])
            raise ArgumentError(f"the module was imported with {', '.join(captured.examples)}, but was given {listed}")
        if missing := [name for name in program.state.values() if name not in state]:
            raise ArgumentError(f"{missing[0]} was removed from the imported module. {_IN_PYTORCH}")
        now = {own: state[name].dtype for name, own in reversed(captured.dtypes.items()) if name in state}
        tensors = list(_tensors_like(captured.examples, given | options, "", now))
        program.check_shapes([x.shape for x in tensors])
        # Where the graph asks for float32, as a norm does, a half type will not do.
        wider = {own: dtype for own, dtype in now.items() if dtype not in HALVES or own in HALVES}
        outputs, changed = program.run(tensors, state, wider)
        with no_grad():
            for name, value in changed.items():
                state[name].copy_(value)
        return outputs

    def _program(self) -> Program:
        tree = dict(self._tree())
        if odd := [path for path in self._captured.paths if not isinstance(tree.get(path), TorchSubmodule)]:
            raise UnsupportedTypeError(f"{odd[0]} was replaced, which an imported module cannot follow. {_IN_PYTORCH}")
        mode = frozenset(path for path in self._captured.paths if tree[path].training)
        if mode not in self._captured.programs:
            odd = sorted(mode ^ self._captured.modes[self.training])
            raise UnsupportedTypeError(f"{odd[0] or 'the module'} was put in a mode of its own. {_IN_PYTORCH}")
        return self._captured.programs[mode]


def _keeps_its_meaning(given: DType, wanted: DType) -> bool:
    """A mask of booleans hides, where one of floats is added; and a narrower integer would wrap round."""
    if wanted in INEXACT:
        return given != BOOL and (given.kind != "c" or wanted.kind == "c")
    return given not in INEXACT and np.can_cast(given, wanted)


def _tensors_like(example: Any, value: Any, name: str, dtypes: Mapping[DType, DType]) -> Iterator[Tensor]:
    """The tensors in `value`. All else in it is part of the graph, and so must be as in the `example`."""
    if isinstance(example, TensorInput):
        x = Tensor(node_of(value))
        if not _keeps_its_meaning(x.dtype, example.dtype):
            raise UnsupportedTypeError(f"input {name} is {example.dtype}, not {x.dtype}; use astype")
        yield x.astype(dtypes.get(example.dtype, example.dtype))
    elif isinstance(example, dict) and isinstance(value, Mapping) and example.keys() == value.keys():
        for key, item in example.items():
            yield from _tensors_like(item, value[key], f"{name}[{key!r}]" if name else key, dtypes)
    elif isinstance(example, list | tuple) and isinstance(value, Sequence) and len(example) == len(value):
        for i, item in enumerate(example):
            yield from _tensors_like(item, value[i], f"{name}[{i}]", dtypes)
    elif type(value) is not type(example) or value != example:
        raise ArgumentError(f"input {name} was {example!r} when the module was imported, and cannot be {value!r}")
