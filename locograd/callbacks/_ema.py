"""A moving average of the weights, which the locales update as part of each step."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from locograd._base.dtypes import accumulator
from locograd._base.errors import ArgumentError
from locograd._base.modes import ModeScope
from locograd._functions.elementwise import where
from locograd._graph import Node
from locograd._ops.layout import detach, layout_like
from locograd._tensor.tensor import Tensor, node_of
from locograd.callbacks._base import Callback


class EMA(Callback):
    """Keeps an exponential moving average of the trained parameters, as PyTorch's ``AveragedModel`` does.

    After the first step it is the weights, and after each other ``decay * average + (1 - decay) * weights``. It is
    computed with the step, so it is rolled back, saved and recovered with it. The model itself is left as it is.

    Examples
    --------
    >>> model, ema = lg.nn.Linear(3, 1), lg.callbacks.EMA(0.9)
    >>> loader = lg.DataLoader(lg.ones((8, 3)), lg.ones((8, 1)), batch_size=4)
    >>> optimizer = lg.optim.SGD(model.parameters(), 0.1)
    >>> trainer = lg.Trainer(model, optimizer, lg.nn.MSELoss(), callbacks=[ema], progress=False)
    >>> history = trainer.fit(loader, epochs=3)
    >>> with ema.average_parameters():
    ...     figures = trainer.evaluate(loader)
    >>> list(ema.averages)
    ['weight', 'bias']
    """

    _averages: dict[str, Tensor]

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, int | float | np.number) or not 0 <= decay <= 1:
            raise ArgumentError(f"EMA: decay lies between 0 and 1, which {decay!r} does not")
        self.decay = float(decay)
        self._model: Any = None
        self._weights: dict[str, Tensor] = {}
        self._reset()

    @property
    def averages(self) -> dict[str, Tensor]:
        """The model's `state_dict` with the averaged parameters. Without a model, the optimizer's, by number."""
        with self.average_parameters():
            if self._model is not None:
                return dict(self._model.state_dict())
            return {name: weight.detach(copy=True) for name, weight in self._weights.items()}

    def average_parameters(self) -> ModeScope:
        """A context manager within which the model has the averaged parameters, to evaluate or save it."""
        if not self._weights:
            raise ArgumentError("this EMA has no averages yet: give it to a run's callbacks, and fit or resume that")
        pairs = ((self._weights[name], average) for name, average in self._averages.items())
        return ModeScope(*((p, "_node", layout_like(node_of(x, p.dtype), p._node.spec)) for p, x in pairs))

    def on_train_begin(self, run: Any) -> None:
        if not run.step_count:  # a new run must not inherit the averages of an earlier one
            self._reset()
        self._attach(run)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": {name: x.detach() for name, x in self._averages.items()}, "count": self._count.detach()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = {name: Tensor(node_of(value)) for name, value in state["averages"].items()}
        self._count = Tensor(node_of(state["count"]))

    def _reset(self) -> None:
        self._averages = {}
        self._count = Tensor(node_of(np.int64(0)))

    def _attach(self, run: Any) -> None:
        weights = run._weights()
        if any(name not in weights or weights[name].shape != x.shape for name, x in self._averages.items()):
            raise ArgumentError("this EMA holds the averages of another model; give each run one of its own")
        self._model, self._weights = run.model, weights

    def _tensors(self) -> Iterator[Tensor]:
        yield from (self._count, *self._averages.values())

    def _propose(self, run: Any, values: Mapping[Tensor, Node]) -> dict[Tensor, Node]:
        """The next values of its tensors, in a step that gives parameters these `values`."""
        self._attach(run)
        proposed = {self._count: (self._count + 1)._node}
        names = {weight: name for name, weight in self._weights.items()}  # of tied weights, one
        for weight, name in names.items():
            dtype = accumulator(weight.dtype)  # a half type would round a step's share away
            if weight in values and name not in self._averages:  # until now it was constant, and so its own average
                self._averages[name] = Tensor(detach(node_of(weight, dtype)))
            if (average := self._averages.get(name)) is not None:
                new = Tensor(detach(values.get(weight, weight._node))).astype(dtype)
                moved = where(self._count > 0, average + (1 - self.decay) * (new - average), new)
                proposed[average] = layout_like(moved._node, weight._node.spec)
        return proposed
