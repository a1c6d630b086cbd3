"""Limited-memory BFGS, optionally within bounds."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from locograd._base.dtypes import HALVES
from locograd._base.errors import ArgumentError, GradientError
from locograd._base.progress import ProgressIndicator
from locograd._functions.creation import zeros_like
from locograd._functions.elementwise import where
from locograd._graph import Node
from locograd._ops.math.half_precision import master_value
from locograd._runtime.client.step_scope import step_scope
from locograd._tensor.grad_mode import enable_grad
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of
from locograd.optim._lbfgs.history import CurvatureHistory
from locograd.optim._lbfgs.line_search import Point, strong_wolfe
from locograd.optim._lbfgs.vectors import (
    Bounds,
    Vector,
    compute_vectors,
    dot,
    largest,
    to_accumulator_dtype,
    total,
    zero_where,
)
from locograd.optim._optimizer import MASTER, Optimizer, load_state_entry
from locograd.optim._update import run_uninterrupted

_LEAST_BOUNDED_SEARCH = 10  # trials, whatever `max_eval` says: with fewer, every step could fail at the same place


@dataclass(frozen=True)
class _Progress:
    """The state that one iteration hands to the next. It is immutable, so a failed step can go back to it."""

    history: CurvatureHistory
    last: tuple[Vector, Vector] | None = None  # the latest step, and the gradient before it
    n_iter: int = 0
    func_evals: int = 0
    masters: Mapping[int, Tensor] = field(default_factory=dict)  # by position: parameters of a half type, in float32


class LBFGS(Optimizer):
    """Limited-memory BFGS. All its vectors stay on the locales, chunked like the parameters.

    Unlike PyTorch's, it takes `bounds`, and its `state_dict` has a layout of its own.

    Parameters
    ----------
    params : iterable of Tensor
    lr : float
        The step length, or with a line search the first one tried.
    max_iter, max_eval : int
        The most iterations, and calls of the closure, in one `step`. `max_eval` defaults to ``1.25 * max_iter``.
    tolerance_grad, tolerance_change : float
        A `step` ends when no gradient is larger, or when the loss or the parameters change by less.
    history_size : int
        The history takes twice this many copies of the parameters.
    line_search_fn : None or "strong_wolfe"
    bounds : (low, high), optional
        Each None, a number, an array or tensor that broadcasts to every parameter, or a dict of those by
        parameter. The closure sees only values within them. With bounds, the line is always searched.

    Examples
    --------
    >>> x = lg.zeros(2, requires_grad=True)
    >>> optimizer = lg.optim.LBFGS([x], bounds=(0, None))
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = ((x - [-1.0, 2.0]) ** 2).sum()
    ...     loss.backward()
    ...     return loss
    >>> first_loss = optimizer.step(closure)
    >>> x.compute().round(6)
    array([0., 2.])
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        bounds: tuple[Any, Any] | None = None,
    ) -> None:
        options = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, options)
        self._bounds = None if bounds is None else Bounds(bounds, self._parameters())
        self._progress = _Progress(CurvatureHistory.empty(self.param_groups[0]["history_size"], self._parameters()))

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ArgumentError("LBFGS moves all parameters as one vector, so it takes only one group")
        super().add_param_group(group)

    @step_scope
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run up to `max_iter` iterations, and give the loss from before them.

        `closure` clears the gradients, records the loss, calls `backward` and returns the loss. If the step
        raises, or is interrupted, the parameters and the history are as they were before it.
        """
        if closure is None:
            raise ArgumentError(
                "LBFGS.step needs a closure that clears the gradients, calls backward and gives the loss"
            )
        options, parameters = self.param_groups[0], self._parameters()
        self._check(options)
        before = [(parameter._node, parameter._grad) for parameter in parameters]
        progress, count = self._progress, self.step_count

        def roll_back() -> None:
            for parameter, (node, grad) in zip(parameters, before, strict=True):
                parameter._node, parameter._grad = node, grad
            self._advance(progress, count)

        try:
            descent = _Descent(parameters, closure, options, self._bounds, progress)
            with ProgressIndicator("L-BFGS", options["max_iter"], "iteration") as indicator:
                descent.iterate(indicator.over(range(1, options["max_iter"] + 1)))
            self._advance(descent.progress, count + 1)
        except BaseException:
            run_uninterrupted(roll_back)
            raise
        STREAM.optimizer_steps += 1
        return descent.first_loss

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the options and the history, without the bounds. Nothing is fetched."""
        history, last = self._progress.history, self._progress.last
        state = {
            i: {**history.pairs(i), "last": [vector[i].detach() for vector in last or ()]}
            for i in range(len(self._parameters()))
        }
        for i, master in self._progress.masters.items():
            state[i][MASTER] = [master.detach()]
        scalars = {"n_iter": self._progress.n_iter, "func_evals": self._progress.func_evals, "pairs": history.seen}
        products = {"sy": history.sy.tolist(), "yy": history.yy.tolist(), "size": history.size}
        return super().state_dict() | {"state": state, "lbfgs": scalars | products}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the options and history of an `LBFGS` of the same parameters. On an error, nothing changes."""
        if "lbfgs" not in state_dict:
            raise ArgumentError("this is not the state of a locograd LBFGS")
        saved, parameters = state_dict["lbfgs"], self._parameters()
        by_number = {int(i): vectors for i, vectors in state_dict["state"].items()}
        if len(by_number) != len(parameters):
            raise ArgumentError(f"the state has {len(by_number)} parameters, and this optimizer {len(parameters)}")
        state = [
            {
                name: [load_state_entry(name, item, to_accumulator_dtype(parameter)) for item in items]
                for name, items in by_number[i].items()
            }
            for i, parameter in enumerate(parameters)
        ]
        sy, yy = (np.reshape(saved[name], [len(saved[name])] * 2) for name in ("sy", "yy"))
        history = replace(CurvatureHistory.empty(saved["size"], parameters), sy=sy, yy=yy, seen=saved["pairs"])
        last = None
        if state[0]["last"]:
            step, gradient = compute_vectors((), *([vectors["last"][i] for vectors in state] for i in range(2)))[1]
            last = (step, gradient)
        masters = {i: vectors[MASTER][0] for i, vectors in enumerate(state) if MASTER in vectors}
        progress = _Progress(
            history.with_saved_pairs(state, parameters), last, saved["n_iter"], saved["func_evals"], masters
        )
        super().load_state_dict({**state_dict, "state": {}})
        self._advance(progress, self.step_count)

    def _advance(self, progress: _Progress, step_count: int) -> None:
        self._progress, self.step_count = progress, step_count
        self.state = {self._parameters()[0]: {"n_iter": progress.n_iter, "func_evals": progress.func_evals}}

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        for name in ("max_iter", "max_eval", "history_size"):
            if not hasattr(options[name], "__index__") or options[name] < 1:
                raise ArgumentError(f"{name} must be a positive integer, not {options[name]!r}")
        if options["line_search_fn"] not in (None, "strong_wolfe"):
            raise ArgumentError(f"line_search_fn is None or 'strong_wolfe', not {options['line_search_fn']!r}")

    def _propose(self, only_if: Node | None) -> NoReturn:
        raise ArgumentError("LBFGS evaluates the loss many times a step; use a Trainer, or call step(closure)")


class _Descent:
    """Runs the iterations of one `LBFGS.step`: for each, a direction from the history, and a search along it."""

    def __init__(
        self,
        parameters: Vector,
        closure: Callable[[], Any],
        options: Mapping[str, Any],
        bounds: Bounds | None,
        progress: _Progress,
    ) -> None:
        self._parameters, self._closure, self._options, self._bounds = parameters, closure, options, bounds
        if progress.history.size != options["history_size"]:
            progress = replace(progress, history=CurvatureHistory.empty(options["history_size"], parameters))
        self.progress = progress
        self.first_loss: Any = None
        self._evaluations = 0

    def iterate(self, iterations: Iterable[int]) -> None:
        options, values = self._options, [to_accumulator_dtype(parameter.detach()) for parameter in self._parameters]
        for i, master in self.progress.masters.items():
            if (parameter := self._parameters[i]).dtype in HALVES:
                values[i] = Tensor(master_value(parameter.detach()._node, master._node))
        point = self._evaluate(self._bounds.clip(values) if self._bounds else values)
        if not math.isfinite(point.loss):
            raise GradientError("LBFGS: the loss or its gradient is not finite at the start; is there NaN in the data?")
        for iteration in iterations:
            if point.steepest <= options["tolerance_grad"]:
                break
            direction, slope, reach, t = self._direction(point)
            if slope > -options["tolerance_change"]:
                break
            start = replace(point, t=0.0, slope=slope)
            if self._bounds or options["line_search_fn"]:
                budget = max(options["max_eval"] - self._evaluations, _LEAST_BOUNDED_SEARCH if self._bounds else 0)
                point = strong_wolfe(partial(self._probe, start, direction), start, t, reach, budget)
            elif iteration == options["max_iter"]:  # the next step begins by evaluating it
                point = replace(start, values=compute_vectors((), self._along(start, direction, t))[1][0], t=t)
            elif not math.isfinite((point := self._probe(start, direction, t)).loss):
                raise GradientError(
                    "LBFGS: a step led to a loss or gradient that is not finite; pass line_search_fn='strong_wolfe'"
                )
            step = _difference(point.values, start.values) if self._bounds else [point.t * part for part in direction]
            self.progress = replace(self.progress, last=(step, start.gradient))
            least = options["tolerance_change"]
            if (
                self._evaluations >= options["max_eval"]
                or point.t * reach <= least
                or abs(point.loss - start.loss) < least
            ):
                break
        self._move_to(point.values)
        for parameter, part in zip(self._parameters, point.gradient, strict=True):
            parameter.grad = None if parameter.grad is None else part
        masters = {i: point.values[i] for i, parameter in enumerate(self._parameters) if parameter.dtype in HALVES}
        self.progress = replace(self.progress, func_evals=self.progress.func_evals + self._evaluations, masters=masters)

    def _direction(self, point: Point) -> tuple[Vector, float, float, float]:
        """The direction, the slope along it, its largest element, and the first step length to try."""
        bounds, history, last = self._bounds, self.progress.history, self.progress.last
        gradient = free = point.gradient
        if bounds:
            # Parameters that a gradient step would carry to a bound take just that step. The history steers
            # the others (Bertsekas's two-metric projection).
            downhill = [-history.scale * part for part in gradient]
            held = bounds.blocked_mask([x + d for x, d in zip(point.values, downhill, strict=True)], downhill)
            free = zero_where(held, gradient)
        if last:
            change = _difference(gradient, last[1])
            if bounds:  # what stays at a bound says nothing of the curvature among the rest
                change = zero_where([mask & (part == 0) for mask, part in zip(held, last[0], strict=True)], change)
            history, dots = history.with_pair(last[0], change, free)
        else:
            dots = history.dots(free)
        direction = history.direction(free, dots)
        if bounds:
            direction = bounds.project(point.values, list(map(where, held, downhill, direction)))

        wanted = [dot(gradient, direction), largest(direction), total(map(abs, direction))]
        numbers, (direction,) = compute_vectors(wanted, direction)
        slope, reach, length = map(float, numbers)
        if not math.isfinite(slope):
            raise GradientError("LBFGS: the square of the gradient overflows; scale the loss down, or use float64")
        t = self._options["lr"] * (1 if self.progress.n_iter else 1 / max(1, length))
        self.progress = replace(self.progress, history=history, last=None, n_iter=self.progress.n_iter + 1)
        return direction, slope, reach, float(t)

    def _along(self, start: Point, direction: Vector, t: float) -> Vector:
        values = [(x + t * d).astype(x.dtype) for x, d in zip(start.values, direction, strict=True)]
        return self._bounds.clip(values) if self._bounds else values

    def _probe(self, start: Point, direction: Vector, t: float) -> Point:
        values, bounds = self._along(start, direction, t), self._bounds
        if bounds is None:
            point = self._evaluate(values, slope=lambda gradient: dot(gradient, direction))
            return replace(point, t=t, promised=t * start.slope)
        stopped = bounds.blocked_mask(values, direction)
        point = self._evaluate(
            values,
            slope=lambda gradient: dot(gradient, zero_where(stopped, direction)),
            promised=lambda _: dot(start.gradient, _difference(values, start.values)),
            bent=lambda _: total(stopped),
        )
        return replace(point, t=t, bent=bool(point.bent))

    def _evaluate(self, values: Vector, **measures: Callable[[Vector], Tensor]) -> Point:
        """Call the closure at `values`. One computation gives the gradient, and the `Point` fields in `measures`."""
        self._move_to(values)
        with enable_grad():
            result = self._closure()
        if result is None or np.prod(np.shape(result)) != 1:
            raise ArgumentError(f"LBFGS: the closure must return the loss, one number, but returned {result!r}")
        if all(parameter.grad is None for parameter in self._parameters):
            raise GradientError("LBFGS: no parameter has a gradient; the closure must call backward() on the loss")
        self.first_loss = self.first_loss if self._evaluations else result
        self._evaluations += 1

        gradient = [to_accumulator_dtype(zeros_like(p) if p.grad is None else p.grad) for p in self._parameters]
        free = self._bounds.project(values, [-part for part in gradient]) if self._bounds else gradient
        loss = result if isinstance(result, Tensor) else Tensor(node_of(result))
        wanted = [loss, largest(gradient), largest(free), *(measure(gradient) for measure in measures.values())]
        numbers, (values, gradient) = compute_vectors(wanted, values, gradient)
        value, _, steepest, *rest = scalars = [number.item() for number in numbers]
        value = value if all(map(math.isfinite, scalars)) else math.inf
        return Point(values, gradient, value, steepest, **dict(zip(measures, rest, strict=True)))

    def _move_to(self, values: Vector) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter._point_at(parameter._fit(value._node))


def _difference(a: Vector, b: Vector) -> Vector:
    return [x - y for x, y in zip(a, b, strict=True)]
