"""An optimizer's formula, and how it is applied to parameters: whole, or in the rows of a sparse gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar

from locograd._autodiff.deferred import defer
from locograd._autodiff.tracing import Placeholder
from locograd._base.dtypes import COMPLEXES
from locograd._graph import Node, Spec, apply
from locograd._ops.indexing.sparse_rows import coalesced, update_rows
from locograd._ops.math.elementwise import cast, imag, make_complex, real, where
from locograd._ops.math.half_precision import master_value
from locograd._tensor.tensor import Tensor


@dataclass(frozen=True)
class Rule:
    """An optimizer's update formula for one parameter. Its fields choose among variants, and are part of a plan's key.

    ``update(parameter, gradient, *state, *numbers)`` returns the new parameter and state. It runs only when a plan is
    made. The numbers, such as the learning rate, are inputs of that plan, so they can change at each step.
    As in PyTorch, the real and the imaginary parts of a complex parameter are updated as two real ones.
    """

    if TYPE_CHECKING:
        update: ClassVar[Callable[..., Sequence[Tensor]]]

    is_lazy = False  # it must leave out the rows that have no gradient

    @property
    def keeps_rows(self) -> bool:
        """Whether rows without a gradient stay as they are, in the parameter and in its state."""
        return self.is_lazy

    @property
    def state_names(self) -> tuple[str, ...]:
        return ()

    def state_specs(self, wide: Spec) -> dict[str, Spec]:
        """The state of a parameter, in order. `wide` is the parameter's spec, with float32 for a half type."""
        return dict.fromkeys(self.state_names, wide)

    def __call__(self, *inputs: Node) -> list[Node]:
        wide = inputs[0].dtype  # never a half type, in which 0.999 is 1
        return [item._node for item in self.update(*(Tensor(cast(node, wide)) for node in inputs))]


@dataclass(frozen=True)
class DescentRule(Rule):
    """A `Rule` with PyTorch's `maximize`, and a weight decay that is added to the gradient."""

    decays: bool
    maximize: bool

    def gradient(self, parameter: Tensor, grad: Tensor, decay: Tensor) -> Tensor:
        grad = -grad if self.maximize else grad
        return grad + decay * parameter if self.decays else grad


@dataclass(frozen=True)
class GroupRule:
    """A `Rule` applied to several parameters at once, so that a step records one node for all of them.

    Its inputs are the numbers; if `is_conditional`, a flag without which nothing changes; and then each parameter
    with its gradient and its state, of which the last is its float32 master copy if it `has_master`.
    """

    rule: Rule
    numbers: int
    is_conditional: bool
    has_master: bool
    shown_as: ClassVar[str] = "optimizer step"  # in a profile

    def __call__(self, *inputs: Node) -> list[Node]:
        results: list[Node] = []
        common, rest = inputs[: self._scalars], iter(inputs[self._scalars :])
        for parameter in rest:
            grad, *state = islice(rest, 1 + len(self.rule.state_specs(parameter.spec)) + self.has_master)
            if self.rule.keeps_rows:  # only the simplified graph shows whether the gradient is sparse
                results += defer(
                    self._by_rows, [*common, grad, parameter, *state], [x.spec for x in (parameter, *state)]
                )
            else:
                results += self._whole(common, grad, parameter, *state)
        return results

    @property
    def _scalars(self) -> int:
        return self.numbers + self.is_conditional

    def _whole(self, common: Sequence[Node], grad: Node, parameter: Node, *state: Node) -> list[Node]:
        numbers = common[: self.numbers]
        if self.has_master:
            value, *moments = self.rule(master_value(parameter, state[-1]), grad, *state[:-1], *numbers)
            after = [cast(value, parameter.dtype), *moments, value]
        elif parameter.dtype in COMPLEXES:
            after = self._by_parts(parameter, grad, state, numbers)
        else:
            after = self.rule(parameter, grad, *state, *numbers)
        return _only_where(common[-1], after, (parameter, *state)) if self.is_conditional else after

    def _by_rows(self, *inputs: Node) -> list[Node]:
        common, (grad, *tables) = inputs[: self._scalars], inputs[self._scalars :]
        if not (sparse := coalesced(grad)):
            after = self._whole(common, grad, *tables)
            if not self.rule.is_lazy:
                return after
            return _only_where((Tensor(grad) != 0).any(tuple(range(1, grad.ndim)), keepdims=True)._node, after, tables)
        rows = [apply(Placeholder(Spec.of(sparse.values.shape, table.dtype))) for table in tables]
        after, known = self._whole(common, sparse.values, *rows), dict(zip(rows, tables, strict=True))
        for result in sorted(after, key=attrgetter("serial")):  # so a later one reads the earlier ones' new rows
            known[result] = update_rows(sparse, known, rows[after.index(result)], result)
        return [known[result] for result in after]

    def _by_parts(self, parameter: Node, grad: Node, state: Sequence[Node], numbers: Sequence[Node]) -> list[Node]:
        """Updates the real and the imaginary parts. Both share any state that is real."""
        reals, imags = (
            self.rule(part(parameter), part(grad), *(part(x) if x.dtype in COMPLEXES else x for x in state), *numbers)
            for part in (real, imag)
        )
        triples = zip((parameter, *state), reals, imags, strict=True)
        return [make_complex(a, b) if old.dtype in COMPLEXES else a for old, a, b in triples]


def _only_where(condition: Node, after: Sequence[Node], before: Sequence[Node]) -> list[Node]:
    return [where(condition, new, old) for new, old in zip(after, before, strict=True)]
