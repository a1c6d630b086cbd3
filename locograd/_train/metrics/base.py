"""The base classes of metrics, and the metric that follows a loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from locograd import nn
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._ops.layout import detach
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor, node_of
from locograd._train.aggregation.decompose import BatchTensors, LossDecomposer
from locograd._train.aggregation.formula import LossParts
from locograd._train.aggregation.totals import Totals, add_batch, as_mean, client_value, record_total, unsplit_parts
from locograd._train.state.attributes import UNSAVED, restore, to_state


class Metric:
    """The base of metrics. A subclass sets `name`, and writes `update`, `compute` and `reset`.

    Keep running totals as lazy tensors in attributes, or in dicts and lists there. The trainer computes those along
    with each step, so they cost no second pass and no waiting.

    Attributes
    ----------
    name : str
        Its key in ``history.epochs``.
    higher_is_better : bool or None
        Tells `EarlyStopping` which way it should go.
    """

    name = "metric"
    higher_is_better: bool | None = None
    _is_record = True

    def update(self, output: Any, /, *targets: Any) -> None:
        """Add one batch, the model's `output` and its `targets`, to the totals."""
        raise NotImplementedError

    def compute(self) -> float:
        """Return the value over all batches since `reset`."""
        raise NotImplementedError

    def reset(self) -> None:
        """Clear the totals. A run calls it as each epoch begins."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors, arrays, numbers and strings in its attributes. Override it for other totals."""
        return {name: value for name, value in to_state(vars(self), [id(self)]).items() if value is not UNSAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the totals from a `state_dict`."""
        restore(vars(self), dict(state))

    def _update_from_run(self, loss: LossParts, tensors: BatchTensors) -> None:
        self.update(*self._require_outputs(tensors.arguments))

    def _require_outputs(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if not outputs:
            raise ArgumentError(f"the metric {self.name!r} needs the batch: call loop.step(loss, output, *targets)")
        return outputs


class Loss(Metric):
    """A loss over all the batches, as if they were one.

    Parameters
    ----------
    function : callable, optional
        ``function(output, *targets)`` gives a batch's figure, such as an error that is watched but not trained on.
        Without one it follows the run's own loss, and `update` takes a mean and, optionally, its count of rows.
    name : str, optional
        By default the function's, or ``"loss"``.
    higher_is_better : bool, optional
        For `EarlyStopping`. It is false for the run's own loss and for those of `lg.nn`.
    """

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        name: str | None = None,
        *,
        higher_is_better: bool | None = None,
    ) -> None:
        self.function, self._decomposer = function, LossDecomposer()
        self.name = name or ("loss" if function is None else getattr(function, "__name__", type(function).__name__))
        inner = function.func if isinstance(function, partial) else function
        built_in = (*vars(nn).values(), *vars(nn.functional).values())
        is_a_loss = inner is None or any(item is inner or item is type(inner) for item in built_in)
        self.higher_is_better = False if higher_is_better is None and is_a_loss else higher_is_better
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        if self.function is None:
            self._add(unsplit_parts(self._one_number(output)._node, targets[0] if targets else 1))
            return
        self._measure(BatchTensors((*getattr(output, "shape", ()), 1)[0], (output, *targets), weights=()))

    def compute(self) -> float:
        return float(Tensor(record_total(self._totals))) if self._totals else float("nan")

    def reset(self) -> None:
        self._totals: Totals = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "higher_is_better"}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "_rows" in state and "_totals" not in state:  # as the first release saved it
            state = {"_totals": as_mean(state["_total"], state["_rows"])}
        super().load_state_dict(state)

    def _update_from_run(self, loss: LossParts, tensors: BatchTensors) -> None:
        if self.function is None:
            self._add(loss)
        else:
            self._measure(tensors)

    def _measure(self, tensors: BatchTensors) -> None:
        assert self.function is not None
        value = self._one_number(self.function(*self._require_outputs(tensors.arguments)))
        self._add(self._decomposer.parts(value, self.function, tensors))

    def _one_number(self, loss: Any) -> Tensor:
        value = Tensor(node_of(loss))
        if value.size != 1:
            raise ShapeError(f"Loss: a batch's {self.name} must be one number, not of shape {value.shape}")
        return value

    def _add(self, parts: LossParts) -> None:
        values = [Tensor(x).detach() if (value := client_value(x)) is None else value for x in parts.leaves]
        self._totals = add_batch(self._totals, parts, values)


class TotalsMetric(Metric):
    """A metric of one output and one target. Its options are not part of its state, so they stay as they were given."""

    _options = ("name", "average", "axis", "threshold", "ignore_index", "k")

    def __init__(self, name: str | None) -> None:
        self.name = name or self.name
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        if not targets:
            raise ArgumentError(f"{type(self).__name__} compares the output with a target, but the batch has none")
        if isinstance(output, tuple | Mapping):
            raise UnsupportedTypeError(
                f"{type(self).__name__} measures one tensor, not a {type(output).__name__}; "
                "subclass it, and pass the right one on in `update`"
            )
        self._measure(*(Tensor(detach(node_of(x))) for x in (output, targets[0])))

    def reset(self) -> None:
        self._totals: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name not in self._options}

    def _measure(self, output: Tensor, target: Tensor) -> None:
        raise NotImplementedError

    def _add(self, **sums: Tensor) -> None:
        for name, value in sums.items():
            self._check_shape(name, value)
        self._totals |= {name: self._totals.get(name, 0) + value for name, value in sums.items()}

    def _check_shape(self, name: str, value: Tensor) -> None:
        if (earlier := self._totals.get(name, value)).shape != value.shape:
            raise ShapeError(
                f"{type(self).__name__}: this batch has {value.size} classes or outputs along its axis, and the "
                f"earlier ones had {earlier.size}; is `axis` the right one?"
            )

    def _fetch(self, *names: str) -> tuple[Any, ...]:
        return tuple(evaluate([node_of(self._totals[name]) for name in names])[0])
