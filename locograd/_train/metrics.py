"""The metrics that `locograd.metrics` exports, and their base class."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from locograd import nn
from locograd._base.chunks import as_axis
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.elementwise import isnan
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


class Accuracy(Metric):
    """The share of labels whose logit is the largest. Labels that are NaN are left out.

    Parameters
    ----------
    axis : int, default 1
        Along which the classes lie; -1 suits ``(batch, length, classes)``.
    threshold : float, optional
        For one score to each yes-or-no label: a score above it means yes. Use 0 for logits, 0.5 for probabilities.
    ignore_index : int, default -100
        The label of what is not counted, such as padding.
    """

    name, higher_is_better = "accuracy", True

    def __init__(self, *, axis: int = 1, threshold: float | None = None, ignore_index: int = -100) -> None:
        self.axis, self.threshold, self.ignore_index = axis, threshold, ignore_index
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        scores, labels = Tensor(node_of(output)), Tensor(node_of(targets[0]))
        if self.threshold is None:
            labels = self._class_labels(scores, labels)
            is_right = scores.argmax(self.axis) == labels
        elif [n for n in scores.shape if n != 1] == [n for n in labels.shape if n != 1]:
            is_right = (scores.reshape(labels.shape) > self.threshold) == (labels > 0.5)
        else:
            raise ShapeError(
                f"Accuracy: with a threshold, scores {scores.shape} and labels {labels.shape} must pair up"
            )
        counted = (labels != self.ignore_index) & ~isnan(labels)
        self._right += (is_right & counted).sum()
        self._counted += counted.sum()

    def _class_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.ndim < 2 or logits.shape[axis := as_axis(self.axis, logits.ndim)] == 1:
            raise ShapeError(
                f"Accuracy: scores {logits.shape} have no classes to choose among. For yes-or-no labels, "
                "pass threshold=0 with logits, or threshold=0.5 with probabilities"
            )
        if labels.shape == logits.shape:  # probabilities
            return labels.argmax(axis)
        if labels.shape != logits.shape[:axis] + logits.shape[axis + 1 :]:
            hint = "; pass axis=-1" * (labels.shape == logits.shape[:-1])
            raise ShapeError(f"Accuracy: logits {logits.shape} and labels {labels.shape} do not belong together{hint}")
        return labels

    def compute(self) -> float:
        return float(self._right / self._counted) if isinstance(self._counted, Tensor) else float("nan")

    def reset(self) -> None:
        self._right: Any = 0
        self._counted: Any = 0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the totals from a `state_dict`. The options stay as they were given."""
        options = ("axis", "threshold", "ignore_index")
        super().load_state_dict({name: value for name, value in state.items() if name not in options})
