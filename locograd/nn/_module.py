"""`Module`, the base class of layers and models."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from locograd._base.dtypes import FLOAT32, FLOATS, INEXACT, accumulator, as_dtype, bfloat16
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._functions.creation import tensor
from locograd._graph.node import from_one_line
from locograd._io.saving import save, state_for, unmatched_keys
from locograd._ops.layout import detach, skip_aliases
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.placement import LocaleChoice, locale_names
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn import _sharding
from locograd.nn._hooks import Hook, call_with_backward_hooks
from locograd.nn._parameter import Parameter, clear_gradients
from locograd.nn._summary import module_html, summarise
from locograd.nn._unregistered import refuse_unregistered

_T = TypeVar("_T")


class UnknownNameError(ArgumentError, AttributeError):
    """A dotted name that a module does not have."""


class UnmatchedKeys(NamedTuple):
    """What `Module.load_state_dict` returns: the names that only the module, or only the state, has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base class of layers and models: assign parameters and modules to attributes, and write `forward`.

    Unlike PyTorch's, it raises if a plain list or dict hides layers from training, and its `state_dict` is a
    snapshot. It is placed with `shard` and `to`, and saved with `save`.

    Examples
    --------
    >>> class Affine(lg.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.scale = lg.nn.Parameter([2.0, 3.0])
    ...     def forward(self, x):
    ...         return self.scale * x + 1
    >>> Affine()(lg.ones(2)).tolist()
    [3.0, 4.0]
    """

    training = True
    _buffer_names: tuple[str, ...] = ()
    _unsaved: frozenset[str] = frozenset()
    _never_half: tuple[str, ...] = ()  # buffers that stay in float32
    _hooks_before: tuple[Hook, ...] = ()
    _hooks_after: tuple[Hook, ...] = ()
    _backward_hooks: tuple[Hook, ...] = ()
    _backward_pre_hooks: tuple[Hook, ...] = ()
    _placement: _sharding.Placement = None

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Record the output for these inputs. Call the module itself, rather than this, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if placement := _sharding.placement_of(vars(self), self._placement):
            inputs, options = _sharding.move_inputs((inputs, options), placement)
        for hook in self._hooks_before:
            if (changed := hook(self, inputs)) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        if self._backward_hooks or self._backward_pre_hooks:
            return call_with_backward_hooks(self, inputs, options)
        return self._forward_and_hooks(inputs, options)

    def _forward_and_hooks(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._is_built_in():
            output = from_one_line(self.forward, *inputs, **options)
        else:
            output = self.forward(*inputs, **options)
        for hook in self._hooks_after:
            if (changed := hook(self, inputs, output)) is not None:
                output = changed
        return output

    def _is_built_in(self) -> bool:
        """Whether a call runs none of the user's code, so that all its ops can be traced to the one calling line."""
        return getattr(self.forward, "__module__", "").startswith("locograd.") and not any(
            map(callable, vars(self).values())
        )

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call ``hook(module, inputs)`` before each call. What it returns, unless None, replaces the inputs."""
        return Hook(self, "_hooks_before", hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call ``hook(module, inputs, output)`` after each call. What it returns, unless None, replaces the output."""
        return Hook(self, "_hooks_after", hook)

    def register_full_backward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call ``hook(module, grad_input, grad_output)`` in each backward pass. It may return another `grad_input`.

        Both are tuples, for the positional arguments and for the results, with None for those without a gradient.
        """
        return Hook(self, "_backward_hooks", hook)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call ``hook(module, grad_output)`` before the module's backward pass. It may return another `grad_output`."""
        return Hook(self, "_backward_pre_hooks", hook)

    def register_buffer(self, name: str, value: Any, persistent: bool = True) -> None:
        """Add a tensor that is not trained. Only a `persistent` one is part of `state_dict`."""
        if isinstance(value, Parameter) or isinstance(vars(self).get(name), Parameter):
            raise UnsupportedTypeError(f"{name} cannot be both a buffer and a parameter")
        self._buffer_names = (*(other for other in self._buffer_names if other != name), name)
        self._unsaved = self._unsaved - {name} if persistent else self._unsaved | {name}
        setattr(self, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, as assigning it to the attribute `name` does."""
        setattr(self, name, param)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Add a child module, as assigning it to the attribute `name` does."""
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
        elif value is not None and name in self._buffer_names:
            delattr(self, name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._buffer_names = tuple(other for other in self._buffer_names if other != name)
        self._unsaved -= {name}

    def _children(self) -> dict[str, "Module"]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules that are attributes of this one, with their names."""
        return _iterate(self._children().items())

    def children(self) -> Iterator["Module"]:
        """The modules that are attributes of this one."""
        return (child for _, child in self.named_children())

    def _tree(self, path: str = "", above: tuple[int, ...] = ()) -> list[tuple[str, "Module"]]:
        if id(self) in above:
            raise ArgumentError(f"{path} is a {type(self).__name__} that contains itself; keep it in a weakref instead")
        tree = [(path, self)]
        for name, value in vars(self).items():
            if isinstance(value, Module):
                tree += value._tree(_dotted(path, name), (*above, id(self)))
        return tree

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        """This module and all within it, by dotted name. A shared one comes once, unless not `remove_duplicate`."""
        return _iterate(self._tree(prefix), remove_duplicate)

    def modules(self) -> Iterator["Module"]:
        """This module and all within it."""
        return (module for _, module in self.named_modules())

    def _named_tensors(self, saved_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        for path, module in self._tree():
            own = [name for name, value in vars(module).items() if isinstance(value, Parameter)]
            for name in (*own, *module._buffer_names):
                if (value := getattr(module, name)) is not None and not (saved_only and name in module._unsaved):
                    yield _dotted(path, name), value

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, by dotted name. A shared one comes once, unless not `remove_duplicate`."""
        modules = self._tree(prefix) if recurse else [(prefix, self)]
        found = [
            (_dotted(path, name), value)
            for path, module in modules
            for name, value in vars(module).items()
            if isinstance(value, Parameter)
        ]
        if recurse:
            refuse_unregistered(modules, Module, each_step=True)
        return _iterate(found, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once; without `recurse`, only this module's own."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, by dotted name. A shared one comes once, unless not `remove_duplicate`."""
        modules = self._tree(prefix) if recurse else [(prefix, self)]
        found = [
            (_dotted(path, name), value)
            for path, module in modules
            for name in module._buffer_names
            if (value := getattr(module, name)) is not None
        ]
        return _iterate(found, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once; without `recurse`, only this module's own."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> "Module":
        """The module with the dotted name `target`."""
        return _look_up(self, "module", target, self._tree())

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with the dotted name `target`."""
        return _look_up(self, "parameter", target, self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with the dotted name `target`."""
        return _look_up(self, "buffer", target, self.named_buffers(remove_duplicate=False))

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on every module within this one, and then on this one."""
        for child in list(self.children()):
            child.apply(fn)
        fn(self)
        return self

    def num_parameters(self, only_trainable: bool = False) -> int:
        """The number of values in the parameters. Shared ones count once."""
        return sum(parameter.size for parameter in self.parameters() if parameter.requires_grad or not only_trainable)

    def summary(self, *inputs: Any) -> str:
        """A table of the layers and their parameters; given example `inputs`, of their outputs' shapes too.

        The inputs are only recorded, in eval mode, so nothing is computed or changed.
        """
        return summarise(self, inputs)

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the parameters and buffers: later steps do not change it. Nothing is fetched."""
        return {name: value.detach(copy=True) for name, value in self._saved_tensors().items()}

    def _saved_tensors(self) -> dict[str, Tensor]:
        refuse_unregistered(self._tree(), Module)
        return dict(self._named_tensors(saved_only=True))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Take values from tensors or arrays, cast to this module's dtypes. On an error, nothing changes.

        With `strict` false, keys that only one side has are returned instead of refused. Tied weights need
        only one of their names.
        """
        if not hasattr(state, "keys"):
            raise UnsupportedTypeError(
                f"the state is a dict, not a {type(state).__name__}; for a file, call load(path)"
            )
        own = self._saved_tensors()
        keys = UnmatchedKeys(*unmatched_keys(own, state))
        problems = [
            f"{name} has shape {tuple(np.shape(state[name]))} instead of {value.shape}"
            for name, value in own.items()
            if name in state and tuple(np.shape(state[name])) != value.shape
        ]
        if strict:
            problems += [f"{name} is missing" for name in keys.missing_keys]
            problems += [f"{name} is unexpected" for name in keys.unexpected_keys]
        if problems := problems or _conflicting_ties(own, state):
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
        return self.load_state_dict(state_for(self._saved_tensors(), path, strict, storage_options), strict)

    def astype(self, dtype: Any) -> Self:
        """Convert the floating-point parameters and buffers in place. Running statistics stay in float32 at least.

        A real dtype leaves complex ones as they are.
        """
        if (dtype := as_dtype(dtype)) not in INEXACT:
            raise UnsupportedTypeError(f"parameters must be of a floating-point type, not {dtype}")
        wide = {getattr(module, name) for module in self.modules() for name in module._never_half}
        for _, value in self._named_tensors():
            if value.dtype in (FLOATS if dtype in FLOATS else INEXACT):
                value.data = value.detach().astype(accumulator(dtype) if value in wide else dtype)
        return self

    def shard(self, layouts: Mapping[str, Any]) -> Self:
        """Shard parameters, and so their gradients and optimizer state, across the locales.

        `layouts` maps names, or globs such as ``"*.weight"``, to chunks in any form that Dask takes. Later keys win.
        """
        _sharding.shard({name: value for name, value in self._named_tensors() if isinstance(value, Parameter)}, layouts)
        return self

    def to(self, locale: LocaleChoice) -> Self:
        """Pin it, in place, to a locale or across several; None unpins it. Its inputs then move there at each call."""
        placement = locale_names(locale)
        _sharding.pin((value for _, value in self._named_tensors()), placement)
        for module in self.modules():
            module._placement = placement
        return self

    def train(self, mode: bool = True) -> Self:
        """Put it and all modules within it in training mode, which dropout and BatchNorm follow."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Put it and all modules within it in evaluation mode."""
        refuse_unregistered(self._tree(), Module, each_step=True, state=False)
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or without `set_to_none` make them zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def extra_repr(self) -> str:
        """The options to show in its repr."""
        return ""

    def __repr__(self) -> str:
        lines = [f"\n({name}): {child!r}".replace("\n", "\n  ") for name, child in self._children().items()]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(lines)}{chr(10) * bool(lines)})"

    def _repr_html_(self) -> str:
        return module_html(self)

    # PyTorch's spellings of `astype`. They come last, since `float` hides the built-in from here on.

    def double(self) -> Self:
        """``astype("float64")``."""
        return self.astype("float64")

    def half(self) -> Self:
        """``astype("float16")``."""
        return self.astype("float16")

    def bfloat16(self) -> Self:
        """``astype(lg.bfloat16)``."""
        return self.astype(bfloat16)

    def float(self) -> Self:
        """``astype("float32")``."""
        return self.astype(FLOAT32)


def _dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _iterate(named: Iterable[tuple[str, _T]], once: bool = True) -> Iterator[tuple[str, _T]]:
    seen = set()
    for name, value in named:
        if not once or id(value) not in seen:
            seen.add(id(value))
            yield name, value


def _look_up(module: Module, kind: str, target: str, named: Iterable[tuple[str, _T]]) -> _T:
    for name, value in named:
        if name == target:
            return value
    raise UnknownNameError(f"this {type(module).__name__} has no {kind} {target!r}")


def _conflicting_ties(own: Mapping[str, Tensor], state: Mapping[str, Any]) -> list[str]:
    """A complaint for each tied tensor that `state` has two values for, of which the later would silently win."""
    firsts: dict[int, str] = {}
    problems = []
    for name, value in own.items():
        if name in state and (first := firsts.setdefault(id(value), name)) != name:
            a, b = (Tensor(detach(node_of(state[key]))) for key in (first, name))
            if skip_aliases(a._node) is not skip_aliases(b._node):
                a, b = a.astype(value.dtype), b.astype(value.dtype)
                if ((a != b) & ((a == a) | (b == b))).any():  # NaN agrees with NaN
                    problems.append(f"{first} and {name} are tied here, but differ; drop one of them from the state")
    return problems
