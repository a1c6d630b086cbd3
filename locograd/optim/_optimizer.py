"""The base class of optimizers: parameter groups, state, and taking a step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from locograd._autodiff.deferred import defer
from locograd._base.dtypes import COMPLEXES, HALVES, DType, accumulator, real_dtype
from locograd._base.errors import ArgumentError, GradientError, ShapeError, UnsupportedTypeError
from locograd._base.modes import Action
from locograd._functions.creation import tensor
from locograd._graph import Node, Spec
from locograd._ops.layout import detach, layout_like
from locograd._ops.math.elementwise import cast
from locograd._ops.movement.shape import fill_with
from locograd._ops.sources import literal
from locograd._runtime.client.session import expect_kernels
from locograd._runtime.client.step_scope import step_scope
from locograd._tensor.grad_mode import enable_grad
from locograd._tensor.random_stream import STREAM
from locograd._tensor.state import PENDING, pending_with
from locograd._tensor.tensor import Tensor
from locograd.nn._parameter import clear_gradients
from locograd.optim._rules import GroupRule, Rule
from locograd.optim._update import RuleCall, Update

_SMALLEST_COMPILED = 1 << 15  # elements of a parameter whose steps are sure to need compiled kernels
_OPTIONAL = ("maximize", "decoupled_weight_decay")  # in a saved state: older versions of PyTorch lack them
MASTER = "master_weight"  # in the state of a parameter of a half type: its value in float32, which keeps small updates


class Proposal(NamedTuple):
    """A step that is recorded but not computed: the tensors' next values, and how to apply and undo the bookkeeping."""

    values: dict[Tensor, Node]
    apply: Action
    undo: Action
    calls: Sequence[RuleCall] = ()


class Optimizer:
    """The base class of optimizers.

    Unlike in PyTorch, `step` is what computes the loss and the gradients, `state_dict` is a snapshot, and giving a
    parameter twice is an error. A subclass with a `step` of its own works only in a plain loop.

    Attributes
    ----------
    param_groups : list of dict
        Each has ``"params"`` and its options. Changes take effect at the next step.
    state : dict
        For each parameter that has been stepped, its count of steps and its state tensors. One of a half type has
        its value in float32 among them, so that updates too small for its own type add up.
    step_count : int
    """

    _needs_parameters = True
    _never_negative: tuple[str, ...] = ("lr", "eps", "weight_decay", "momentum")
    _seen_by_jit = ("param_groups",)

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise UnsupportedTypeError("an optimizer takes a list of tensors; put this one in [...]")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        self.step_count = 0
        items = params if isinstance(params, set | frozenset) else list(params)
        for group in items if isinstance(next(iter(items), None), Mapping) else [{"params": items}]:
            self.add_param_group(group)
        if self._needs_parameters and not self._parameters():
            raise ArgumentError("the optimizer got no parameters; was model.parameters() already used up, or empty?")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add a dict of ``"params"`` and the options in which they differ from the defaults."""
        given = group["params"]
        if isinstance(given, set | frozenset):
            raise UnsupportedTypeError("a set of parameters has no order, which a saved state needs; pass a list")
        items = [given] if isinstance(given, Tensor) else given
        parameters = [item[-1] if isinstance(item, tuple) else item for item in items]  # of named_parameters()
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
        if any(parameter.size >= _SMALLEST_COMPILED for parameter in parameters):
            expect_kernels()

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        if not value >= 0:
            raise ArgumentError(f"lr must not be negative, but is {value}")
        for group in self.param_groups:
            group["lr"] = float(value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or without `set_to_none` make them zeros."""
        clear_gradients(self._parameters(), set_to_none)

    @step_scope
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update the parameters that have gradients. This is when the loss and the gradients are computed.

        If it raises, or is interrupted, the step has happened whole or not at all. It moves no random numbers.
        """
        with enable_grad():
            loss = closure() if closure else None
        update = self._start()
        update.wait()
        update.commit()
        STREAM.optimizer_steps += 1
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
        groups, parameters = state_dict.get("param_groups", [{}]), self._parameters()
        if missing := [name for name in (*self.defaults, "params") if name not in groups[0] and name not in _OPTIONAL]:
            raise ArgumentError(f"this is not the state of {type(self).__name__}: it lacks {', '.join(missing)}")
        counts = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if counts[0] != counts[1]:
            raise ArgumentError(f"the state has groups of {counts[0]} parameters, and this optimizer {counts[1]}")
        options = [
            {**own, **{name: tuple(v) if name == "betas" else v for name, v in saved.items()}, "params": own["params"]}
            for own, saved in zip(self.param_groups, groups, strict=True)
        ]
        for group in options:
            self._check(group)
        group_of, state = [group for group in options for _ in group["params"]], {}
        for i, saved in state_dict["state"].items():
            parameter = parameters[int(i)]
            specs = self._state_specs(group_of[int(i)], parameter)
            state[parameter] = {
                name: load_state_entry(name, v, parameter, specs.get(name))
                for name, v in saved.items()
                if v is not None
            }
        for own, group in zip(self.param_groups, options, strict=True):
            own.update(group)
        self.state = state
        self.step_count = state_dict.get("step_count", max((s.get("step", 0) for s in state.values()), default=0))

    def __repr__(self) -> str:
        groups = (
            f"{len(group['params'])} tensors, " + ", ".join(f"{name}={group[name]}" for name in self.defaults)
            for group in self.param_groups
        )
        return f"{type(self).__name__}({'; '.join(groups)})"

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _check(self, options: Mapping[str, Any]) -> None:
        for name in self._never_negative:
            if not options.get(name, 0) >= 0:
                raise ArgumentError(f"{name} must not be negative, but is {options[name]}")
        if "betas" in options and (len(options["betas"]) != 2 or not all(0 <= b < 1 for b in options["betas"])):
            raise ArgumentError(f"betas are two numbers in [0, 1), not {options['betas']}")

    def _rule(self, options: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Rule, Sequence[float]]:
        """The formula for a parameter's next step, and its numbers."""
        raise NotImplementedError

    def _initial_value(self, name: str, options: Mapping[str, Any]) -> float:
        """What fills the state tensor `name` before its first step."""
        return 0

    def _state_specs(self, options: Mapping[str, Any], parameter: Tensor) -> dict[str, Spec]:
        """For loading. An optimizer whose state is not all laid out like the parameter gives its rule's specs."""
        return {}

    def _pending_buffers(self, besides: Sequence[Tensor] = ()) -> list[Tensor]:
        """Buffers that share work with this step. Computed with it, they pin no old values and need no second pass."""
        if not PENDING:
            return []
        return pending_with((t._node for p in self._parameters() for t in (p, p.grad) if t is not None), besides)

    def _start(
        self,
        fetch: Sequence[Node] = (),
        keep: Sequence[Tensor] = (),
        only_if: Node | None = None,
        derive: Callable[[Mapping[Tensor, Node]], dict[Tensor, Node]] = lambda values: {},
    ) -> Update:
        """Start a step that also fetches `fetch` and computes the tensors `keep` in place.

        If `only_if` turns out false, the parameters and their state tensors keep their values. `derive` gives more
        tensors' new values from the step's, such as averages of the weights.
        """
        kept = {item: detach(item._node) for item in (*keep, *self._pending_buffers(keep))}
        values, apply, undo, calls = self._propose(only_if)
        update = Update(kept | values | derive(values), fetch, apply, undo, buffers=kept)
        update.calls = calls
        return update

    def _propose(self, only_if: Node | None) -> Proposal:
        """Record a step. Parameters that share a rule, its numbers and a dtype are updated by one node."""
        values: dict[Tensor, Node] = {}
        state, calls = dict(self.state), []
        alike: dict[tuple[int, Rule, tuple[float, ...], DType], list[Tensor]] = defaultdict(list)
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if parameter.grad is not None:
                    rule, numbers = self._rule(group, state.get(parameter, {}))
                    alike[index, rule, tuple(numbers), parameter.dtype].append(parameter)
        for (index, rule, numbers, own), parameters in alike.items():
            has_master, dtype = own in HALVES, accumulator(real_dtype(own))
            inputs = [*(literal(number, dtype) for number in numbers), *([] if only_if is None else [only_if])]
            calls.append(RuleCall(self, self.param_groups[index], rule, inputs[: len(numbers)], parameters))
            changed: dict[Tensor, Spec] = {}
            for parameter in parameters:
                assert parameter.grad is not None
                old, wide = state.get(parameter, {}), wide_spec(parameter)
                new = state[parameter] = {**old}
                inputs += parameter._node, parameter.grad._node
                changed[parameter] = parameter._node.spec
                for name, spec in (*rule.state_specs(wide).items(), *[(MASTER, wide)] * has_master):
                    if name not in old:
                        first = self._initial_value(name, self.param_groups[index])
                        new[name] = Tensor(fill_with(complex(first, first) if spec.dtype in COMPLEXES else first, spec))
                    inputs.append(_convert_to(new[name]._node, spec))
                    changed[new[name]] = spec
                new["step"] = old.get("step", 0) + 1
            each = GroupRule(rule, len(numbers), only_if is not None, has_master)
            results = defer(each, inputs, list(changed.values()))
            values.update(zip(changed, results, strict=True))
        return self._proposal(values, state)._replace(calls=calls)

    def _proposal(self, values: dict[Tensor, Node], state: dict[Tensor, dict[str, Any]]) -> Proposal:
        before, after = (self.state, self.step_count), (state, self.step_count + 1)

        def go_to(position: tuple[dict[Tensor, dict[str, Any]], int]) -> None:
            self.state, self.step_count = position

        return Proposal(values, lambda: go_to(after), lambda: go_to(before))


def check_hints(hints: Mapping[str, Any]) -> None:
    """Accept and ignore the options with which PyTorch chooses among its implementations."""
    if unknown := [name for name in hints if name not in ("foreach", "fused", "capturable", "differentiable")]:
        raise UnsupportedTypeError(f"this optimizer has no option {', '.join(unknown)}")
    if hints.get("differentiable"):
        raise ArgumentError("no gradient flows through a step; write the update with lg.grad to differentiate it")


def check_fraction(options: Mapping[str, Any], name: str) -> None:
    if not 0 <= options[name] <= 1:
        raise ArgumentError(f"{name} lies in [0, 1], which {options[name]} does not")


def check_step_is_built_in(optimizer: Optimizer, user: str) -> None:
    """Refuse a subclass with its own `step`: a trainer or a `Composite` calls `_propose`, so would pass over it."""
    if type(optimizer).step is not Optimizer.step:
        raise UnsupportedTypeError(
            f"{user} would never call the step that {type(optimizer).__name__} defines; call it in a plain loop"
        )


def load_state_entry(name: str, value: Any, parameter: Tensor, spec: Spec | None = None) -> Any:
    """Convert a saved entry of a parameter's state, and lay it out as `spec`, or else like the parameter."""
    if name == "step":
        return int(value)
    spec = spec or wide_spec(parameter)
    if (shape := tuple(np.shape(value))) != spec.shape:
        raise ShapeError(f"the state's {name} has shape {shape}, and its parameter {parameter.shape}")
    return Tensor(_convert_to(tensor(value, spec.dtype, chunks=spec.chunks)._node, spec))


def wide_spec(parameter: Tensor) -> Spec:
    """The spec of `parameter`, with float32 for a half type."""
    spec = parameter._node.spec
    return spec if spec.dtype not in HALVES else Spec.of(spec.shape, accumulator(spec.dtype), spec.chunks, spec.locales)


def _convert_to(node: Node, spec: Spec) -> Node:
    return layout_like(cast(node, spec.dtype), spec)
