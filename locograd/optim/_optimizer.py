"""What all optimizers share: parameter groups, state, and taking a step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from locograd._deferred import deferred
from locograd._draws import STREAM
from locograd._dtypes import HALVES, DType, accumulator
from locograd._errors import ArgumentError, GradientError, ShapeError, UnsupportedTypeError
from locograd._functions.creation import tensor
from locograd._grad_mode import enable_grad
from locograd._graph import Node, Spec, topological
from locograd._ops.elementwise import cast
from locograd._ops.layout import detached, laid_out_like
from locograd._ops.shape import filled
from locograd._ops.sources import small
from locograd._tensor import PENDING, Tensor
from locograd.nn._module import clear_gradients
from locograd.optim._update import Update


@dataclass(frozen=True)
class Rule:
    """An update formula. Its fields choose among variants; its numbers come anew each step.

    ``update(parameter, gradient, *state, *numbers)`` gives the new parameter and state. It runs only when
    a plan is made.
    """

    if TYPE_CHECKING:
        update: ClassVar[Callable[..., Sequence[Tensor]]]

    @property
    def state_names(self) -> tuple[str, ...]:
        return ()

    def __call__(self, *inputs: Node) -> list[Node]:
        wide = accumulator(inputs[0].dtype)  # in a half type, 0.999 is 1
        parameter, *state = self.update(*(Tensor(cast(node, wide)) for node in inputs))
        return [cast(parameter._node, inputs[0].dtype), *(item._node for item in state)]


class Optimizer:
    """The base of the optimizers.

    Attributes
    ----------
    param_groups : list of dict
        Each has ``"params"`` and its options. Changes take effect at the next step.
    state : dict
        For each parameter that has been stepped, its count of steps and its state tensors.
    step_count : int
    """

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise UnsupportedTypeError("an optimizer takes a list of tensors; put this one in [...]")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        self.step_count = 0
        items = list(params)
        for group in items if items and isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)
        if not self._parameters():
            raise ArgumentError("the optimizer got no parameters; was model.parameters() already used up, or empty?")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        given = group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise UnsupportedTypeError(f"an optimizer trains tensors, not a {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise GradientError("an optimizer trains leaves; use t.detach().requires_grad_() on a result")
        everything = [*self._parameters(), *parameters]
        if len(set(everything)) < len(everything):
            raise ArgumentError("a parameter was given to the optimizer twice")
        options = {**self.defaults, **group, "params": parameters}
        self._check(options)
        self.param_groups.append(options)

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update the parameters that have gradients. This is when the loss and the gradients are computed.

        If it raises, or is interrupted, the step has happened whole or not at all.
        """
        with enable_grad():
            loss = closure() if closure else None
        update = self._start()
        update.wait()
        update.commit()
        STREAM.next_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in PyTorch's layout, with ``"step_count"`` beside it. Nothing is fetched."""
        number = {parameter: i for i, parameter in enumerate(self._parameters())}
        return {
            "state": {
                number[parameter]: {name: v.detach() if isinstance(v, Tensor) else v for name, v in state.items()}
                for parameter, state in self.state.items()
            },
            "param_groups": [{**group, "params": [number[p] for p in group["params"]]} for group in self.param_groups],
            "step_count": self.step_count,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the options and state of an optimizer of the same parameters. On an error, nothing changes."""
        groups, parameters = state_dict["param_groups"], self._parameters()
        counts = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if counts[0] != counts[1]:
            raise ArgumentError(f"the state has groups of {counts[0]} parameters, and this optimizer {counts[1]}")
        state = {
            parameters[int(i)]: {name: _loaded(name, value, parameters[int(i)]) for name, value in saved.items()}
            for i, saved in state_dict["state"].items()
        }
        for own, saved in zip(self.param_groups, groups, strict=True):
            own.update({name: value for name, value in saved.items() if name != "params"})
        self.state = state
        self.step_count = state_dict.get("step_count", max((s.get("step", 0) for s in state.values()), default=0))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _check(self, options: Mapping[str, Any]) -> None:
        for name in ("lr", "eps", "weight_decay", "momentum"):
            if not options.get(name, 0) >= 0:
                raise ArgumentError(f"{name} must not be negative, but is {options[name]}")

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        """The formula for a parameter's next step, and its numbers."""
        raise NotImplementedError

    def _pending_buffers(self) -> list[Tensor]:
        """Buffers that were computed from these parameters. Computed with the step, they pin no old values."""
        if not PENDING:
            return []
        own, found = set(map(id, self._parameters())), []
        for key, buffer in list(PENDING.items()):
            if buffer._node.payload is not None or buffer.requires_grad:
                del PENDING[key]
            elif any(node.owner and id(node.owner()) in own for node in topological([buffer._node])):
                found.append(buffer)
        return found

    def _start(self, fetch: Sequence[Node] = (), keep: Sequence[Tensor] = ()) -> Update:
        """Start a step that also fetches `fetch` and computes the tensors `keep` in place."""
        values = {item: detached(item._node) for item in (*keep, *self._pending_buffers())}
        state = dict(self.state)
        scalars: dict[tuple[int, int, float, DType], Node] = {}
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                old, spec = state.get(parameter, {}), parameter._node.spec
                rule, numbers = self._rule(group, old)
                wide = _state_spec(parameter)
                moments = {name: old[name] if name in old else Tensor(filled(0, wide)) for name in rule.state_names}
                inputs = [parameter._node, parameter.grad._node, *(_like(m._node, wide) for m in moments.values())]
                for position, number in enumerate(numbers):
                    key = (index, position, number, wide.dtype)
                    inputs.append(scalars.get(key) or scalars.setdefault(key, small(number, wide.dtype)))
                results = deferred(rule, inputs, [spec, *[wide] * len(moments)])
                values.update(zip([parameter, *moments.values()], results, strict=True))
                state[parameter] = {**old, **moments, "step": old.get("step", 0) + 1}

        before, after = (self.state, self.step_count), (state, self.step_count + 1)

        def go_to(position: tuple[dict[Tensor, dict[str, Any]], int]) -> None:
            self.state, self.step_count = position

        return Update(values, fetch, lambda: go_to(after), lambda: go_to(before))


def _loaded(name: str, value: Any, parameter: Tensor) -> Any:
    if name == "step":
        return int(value)
    if tuple(np.shape(value)) != parameter.shape:
        raise ShapeError(f"the state's {name} has shape {tuple(np.shape(value))}, and its parameter {parameter.shape}")
    spec = _state_spec(parameter)
    return Tensor(_like(tensor(value, spec.dtype, chunks=spec.chunks)._node, spec))


def _state_spec(parameter: Tensor) -> Spec:
    spec = parameter._node.spec
    return spec if spec.dtype not in HALVES else Spec.of(spec.shape, accumulator(spec.dtype), spec.chunks, spec.locales)


def _like(node: Node, spec: Spec) -> Node:
    return laid_out_like(cast(node, spec.dtype), spec)
