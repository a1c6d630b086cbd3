"""Several optimizers that step as one, and one that does nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._graph import Node
from locograd._tensor.tensor import Tensor
from locograd.optim._optimizer import Optimizer, Proposal, check_step_is_built_in


class Composite(Optimizer):
    """Several optimizers, of different parameters, that step together: whole or not at all. Not in PyTorch.

    Its `param_groups` are theirs, so one scheduler scales all of their rates.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise UnsupportedTypeError(f"Composite takes optimizers, one an argument, not {optimizer!r}")
            check_step_is_built_in(optimizer, "Composite")
        if not optimizers:
            raise ArgumentError("Composite got no optimizers, so it has no parameters")
        self.optimizers, self.defaults, self.step_count = optimizers, {}, 0
        self._check_disjoint()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of all its optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:  # type: ignore[override]
        """The state of all its optimizers, by parameter."""
        return {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        raise ArgumentError("a Composite has no options of its own; add the group to one of its `optimizers`")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of each optimizer's state. Nothing is fetched."""
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers], "step_count": self.step_count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of a `Composite` of the same optimizers. On an error, nothing changes."""
        if len(state_dict.get("optimizers", ())) != len(self.optimizers):
            raise ArgumentError(f"this is not the state of a Composite of {len(self.optimizers)} optimizers")
        before = self.state_dict()
        try:
            self._load(state_dict)
        except BaseException:
            self._load(before)
            raise

    def __repr__(self) -> str:
        return "Composite(" + "".join(f"\n  {optimizer!r}" for optimizer in self.optimizers) + "\n)"

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.step_count = int(state_dict["step_count"])

    def _check_disjoint(self) -> None:
        parameters = self._parameters()
        if len(set(parameters)) < len(parameters):
            raise ArgumentError("a parameter belongs to two of the Composite's optimizers; is it a shared weight?")

    def _propose(self, only_if: Node | None) -> Proposal:
        self._check_disjoint()
        proposals, count = [optimizer._propose(only_if) for optimizer in self.optimizers], self.step_count
        applying, undoing = [proposal.apply for proposal in proposals], [proposal.undo for proposal in proposals]

        def go(actions: Iterable[Any], step_count: int) -> None:
            for action in actions:
                action()
            self.step_count = step_count

        values = {tensor: node for proposal in proposals for tensor, node in proposal.values.items()}
        calls = [call for proposal in proposals for call in proposal.calls]
        return Proposal(values, lambda: go(applying, count + 1), lambda: go(undoing, count), calls)


class NoOp(Optimizer):
    """An optimizer that counts steps and clears gradients, but changes no parameter, and needs none. Not in PyTorch."""

    _needs_parameters = False

    def __init__(self, params: Iterable[Any] = (), lr: float = 0.0) -> None:
        super().__init__(params, {"lr": lr})

    def _propose(self, only_if: Node | None) -> Proposal:
        return self._proposal({}, self.state)
