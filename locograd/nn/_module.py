"""Modules and their parameters."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from locograd._dtypes import FLOAT32, FLOATS, as_dtype
from locograd._errors import ArgumentError, UnsupportedTypeError
from locograd._functions.creation import tensor, zeros_like
from locograd._grad_mode import no_grad
from locograd._graph.node import from_one_line
from locograd._io.saving import save, state_for
from locograd._placement import LocaleChoice
from locograd._tensor import Tensor


class Parameter(Tensor):
    """A tensor that a module trains: float32 by default, and on every locale unless it has `chunks` or a `locale`."""

    __slots__ = ()

    def __init__(
        self,
        data: Any,
        requires_grad: bool = True,
        *,
        dtype: Any = None,
        chunks: Any = None,
        locale: LocaleChoice = None,
    ) -> None:
        super().__init__(tensor(data, FLOAT32 if dtype is None else dtype, chunks=chunks, locale=locale)._node)
        self.requires_grad, self._is_state = requires_grad, True


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        parameter.grad = None if set_to_none or parameter.grad is None else zeros_like(parameter)


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model. Assign parameters and modules to its attributes, and write `forward`."""

    training = True
    _buffer_names: tuple[str, ...] = ()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self._is_built_in():
            return from_one_line(self.forward, *inputs, **options)
        return self.forward(*inputs, **options)

    def _is_built_in(self) -> bool:
        """Whether a call runs none of the user's lines."""
        return getattr(self.forward, "__module__", "").startswith("locograd.") and not any(
            map(callable, vars(self).values())
        )

    def register_buffer(self, name: str, value: Any) -> None:
        """Add a tensor that is saved with the module but not trained."""
        self._buffer_names = (*(other for other in self._buffer_names if other != name), name)
        setattr(self, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def add_module(self, name: str, module: "Module | None") -> None:
        if module is not None and not isinstance(module, Module):
            raise UnsupportedTypeError(f"{type(self).__name__} takes modules, and {module!r} is not one")
        if not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(f"{name!r} cannot name a module: it is empty, has a dot, or is taken by a method")
        setattr(self, name, module)

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and not isinstance(value, Parameter):
            if isinstance(vars(self).get(name), Parameter):
                raise UnsupportedTypeError(
                    f"{name} is a parameter, and a {type(value).__name__} would not be trained; "
                    f"assign an nn.Parameter, or set {name}.data"
                )
            if name in self._buffer_names:
                value = tensor(value)
                value._is_state = True
                value._point_at(value._node)
        super().__setattr__(name, value)

    # Walking

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module and all within it, by dotted name; one that is shared appears under each name."""
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            prefix, module = pending.pop()
            yield prefix, module
            pending += [(f"{prefix}.{name}" if prefix else name, child) for name, child in module.named_children()][
                ::-1
            ]

    def modules(self) -> Iterator["Module"]:
        return iter({id(module): module for _, module in self.named_modules()}.values())

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self.named_modules():
            own = [name for name, value in vars(module).items() if isinstance(value, Parameter)]
            for name in (*own, *module._buffer_names):
                if (value := getattr(module, name)) is not None:
                    yield f"{prefix}.{name}".lstrip("."), value

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its first name."""
        seen = set()
        for name, value in self._named_tensors():
            if isinstance(value, Parameter) and id(value) not in seen:
                seen.add(id(value))
                yield name, value

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def buffers(self) -> Iterator[Tensor]:
        return (value for _, value in self._named_tensors() if not isinstance(value, Parameter))

    def num_parameters(self) -> int:
        return sum(parameter.size for parameter in self.parameters())

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the parameters and buffers: later steps do not change it. Nothing is fetched."""
        return {name: value.detach() for name, value in self._named_tensors()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Take values from tensors or arrays, cast to this module's dtypes. On an error, nothing changes.

        With `strict` false, keys that only one side has are returned instead of refused.
        """
        own = dict(self._named_tensors())
        keys = UnmatchedKeys([name for name in own if name not in state], [name for name in state if name not in own])
        problems = [
            f"{name} has shape {tuple(np.shape(state[name]))} instead of {value.shape}"
            for name, value in own.items()
            if name in state and tuple(np.shape(state[name])) != value.shape
        ]
        if strict:
            problems += [f"{name} is missing" for name in keys.missing_keys]
            problems += [f"{name} is unexpected" for name in keys.unexpected_keys]
        if problems:
            raise ArgumentError(f"the state does not fit this {type(self).__name__}: {'; '.join(problems)}")
        loaded = [
            (value, tensor(state[name], value.dtype, chunks=value.chunks))
            for name, value in own.items()
            if name in state
        ]
        with no_grad():
            for value, new in loaded:
                value.copy_(new)
        return keys

    def save(self, path: Any, *, storage_options: dict[str, Any] | None = None) -> None:
        """Save `state_dict` as a checkpoint, or as the weight file that the suffix names. See `locograd.save`."""
        save(self.state_dict(), path, storage_options=storage_options)

    def load(self, path: Any, strict: bool = True, *, storage_options: dict[str, Any] | None = None) -> UnmatchedKeys:
        """`load_state_dict` from a checkpoint or a weight file, read and checked now. On an error, nothing changes."""
        return self.load_state_dict(state_for(self.state_dict(), path, strict, storage_options), strict)

    def astype(self, dtype: Any) -> Self:
        """Convert the floating-point parameters and buffers in place."""
        if (dtype := as_dtype(dtype)) not in FLOATS:
            raise UnsupportedTypeError(f"parameters must be of a floating-point type, not {dtype}")
        for _, value in self._named_tensors():
            if value.dtype in FLOATS:
                value.data = value.detach().astype(dtype)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [f"\n({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(lines)}{chr(10) * bool(lines)})"


class Layer(Module):
    """A built-in module, which shows its options when printed."""

    def extra_repr(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | tuple) and name[0] != "_" and name not in ("training", "inplace")
        )
        return ", ".join(shown) + ", bias=False" * (vars(self).get("bias", True) is None)
