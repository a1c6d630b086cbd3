"""The iterations of one step of L-BFGS, and the tests by which they end."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from locograd._base.dtypes import HALVES
from locograd._base.errors import ArgumentError, GradientError
from locograd._functions.creation import zeros_like
from locograd._functions.elementwise import maximum, where
from locograd._ops.math.half_precision import master_value
from locograd._tensor.grad_mode import enable_grad
from locograd._tensor.tensor import Tensor, node_of
from locograd.optim._lbfgs.history import CurvatureHistory
from locograd.optim._lbfgs.line_search import Point, strong_wolfe
from locograd.optim._lbfgs.vectors import (
    Bounds,
    Vector,
    compute_vectors,
    dot,
    largest,
    real_parts,
    to_accumulator_dtype,
    total,
    zero_where,
)

_FEWEST_TRIALS = 10  # of a search that must be made, whatever `max_eval` says: or every step could fail at one place
_MOST_BOUNDED_TRIALS = 20
_LEAST_CURVATURE = 1e-10  # of a pair, in units of the loss; a flatter one would spoil the estimate
_FIRST_CHANGE = 0.1  # the most, as a share of the largest parameter, while nothing is known of the curvature
_OFF_SCALE = 1e3  # the factor by which PyTorch's first step must be wrong to be replaced
_ROUNDING = 100  # the error of a loss, in units of its last place
_UNSETTLED = 0.01  # a gradient that keeps this share of its peak, or changes by less, is far from its zero
_CONVERGED = ("tolerance_grad", "tolerance_change", "rounding")


@dataclass(frozen=True)
class Progress:
    """The state that one iteration hands to the next. It is immutable, so a failed step can go back to it."""

    history: CurvatureHistory
    last: tuple[Vector, Vector] | None = None  # the latest step, and the gradient before it
    n_iter: int = 0
    func_evals: int = 0
    masters: Mapping[int, Tensor] = field(default_factory=dict)  # by position: parameters of a half type, in float32
    loss_scale: float = 0.0  # the largest magnitude that the loss has had
    stop_reason: str | None = None
    peaks: Vector | None = None  # with bounds: the largest gradient of each element that began at zero, else infinity


class _Line(NamedTuple):
    direction: Vector
    slope: float
    reach: float  # the direction's largest element
    t: float  # the first step length to try
    expected: float  # the fall in the loss over a step of the natural length, to first order
    must_search: bool


class Descent:
    """Runs the iterations of one `LBFGS.step`: for each, a direction from the history, and a search along it."""

    def __init__(
        self,
        parameters: Vector,
        closure: Callable[[], Any],
        options: Mapping[str, Any],
        bounds: Bounds | None,
        progress: Progress,
    ) -> None:
        self._parameters, self._closure, self._options, self._bounds = parameters, closure, options, bounds
        self.progress = progress
        if progress.history.size != options["history_size"]:
            self._clear_history()
        self.first_loss: Any = None
        self._evaluations = self._failures = 0

    def iterate(self, iterations: Iterable[int]) -> None:
        values = [to_accumulator_dtype(parameter.detach()) for parameter in self._parameters]
        for i, master in self.progress.masters.items():
            if (parameter := self._parameters[i]).dtype in HALVES:
                values[i] = Tensor(master_value(parameter.detach()._node, master._node))
        point = self._evaluate(self._bounds.clip(values) if self._bounds else values)
        if not math.isfinite(point.loss):
            raise GradientError("LBFGS: the loss or its gradient is not finite at the start; is there NaN in the data?")
        if self._bounds and self.progress.peaks is None:
            peaks = [where(x == 0, abs(part), math.inf) for x, part in zip(point.values, point.gradient, strict=True)]
            self.progress = replace(self.progress, peaks=compute_vectors((), peaks)[1][0])
        reason = None
        for iteration in iterations:
            point, reason = self._iteration(point, is_last=iteration == self._options["max_iter"])
            if reason in _CONVERGED and (further := self._move_unscaled(point)):
                point, reason = further, None
            if reason:
                break
        self._move_to(point.values)
        for parameter, part in zip(self._parameters, point.gradient, strict=True):
            parameter.grad = None if parameter.grad is None else part
        self.progress = replace(
            self.progress,
            func_evals=self.progress.func_evals + self._evaluations,
            masters={i: point.values[i] for i, parameter in enumerate(self._parameters) if parameter.dtype in HALVES},
            stop_reason=reason or "max_iter",
        )

    def _iteration(self, start: Point, is_last: bool) -> tuple[Point, str | None]:
        """The next point, and the reason to stop there if there is one.

        PyTorch's tolerances suit a loss and parameters of about 1. In other units they would be met at once, so they
        are tightened, and never loosened.
        """
        options, failures = self._options, self._failures
        self.progress = replace(self.progress, loss_scale=max(self.progress.loss_scale, abs(start.loss)))
        unit, (least_fall, noise) = min(1, self.progress.loss_scale), self._negligible_falls(start)
        is_flat = start.steepest * max(1, start.size) <= options["tolerance_grad"] * unit
        # A start at zero says nothing of the units, so there only a search can tell that a gradient is small.
        if is_flat and (self.progress.n_iter or not start.steepest or (start.size and self._bends_near(start))):
            return start, "tolerance_grad"
        line = self._line(start)
        if line.slope == 0:
            return start, "tolerance_grad" if is_flat else "underflow"
        # A diagonal may be far too small for an element that has hardly moved, and a search shows that.
        if line.expected < (min(least_fall, noise) if self._bounds else least_fall):
            return start, "tolerance_change"

        start = replace(start, t=0.0, slope=line.slope)
        is_searched = line.must_search or options["line_search_fn"] or self._failures
        if is_last and not is_searched:  # the next step begins by evaluating it
            values = compute_vectors((), self._along(start, line.direction, line.t))[1][0]
            self._note_step(start, point := replace(start, values=values, t=line.t), line)
            return point, None
        point = self._search(start, line) if is_searched else self._probe(start, line.direction, line.t)
        if not math.isfinite(point.loss):
            point = self._search(start, line._replace(t=line.t / 4, must_search=True))
        self._note_step(start, point, line)

        is_spent, has_failed = self._evaluations >= options["max_eval"], self._failures > failures
        if not point.t:
            if is_flat or line.expected < least_fall:
                return point, "tolerance_grad" if is_flat else "tolerance_change"
            if line.expected <= noise or line.t * line.reach <= _precision(start) * start.size:
                return point, "rounding"
            if self._bounds and len(self.progress.history.sy) and not is_spent:
                self._clear_history()  # as L-BFGS-B does: the gradient may lead on where the history does not
                return point, None
            return point, "not_finite" if has_failed else "max_eval" if is_spent else "line_search"
        least_step = options["tolerance_change"] * min(1, start.size)
        fall, large = start.loss - point.loss, max(_OFF_SCALE * least_fall, noise)
        # A short step may be a long one for a small element, and an equal loss may lie across the valley.
        is_short = point.t * line.reach <= least_step and fall <= large
        is_level = abs(fall) < least_fall and point.t * point.slope <= large
        if is_short or is_level:
            return point, "not_finite" if has_failed else "tolerance_change"
        return point, "max_eval" if is_spent and not is_last else None

    def _bends_near(self, start: Point) -> bool:
        """Whether the slope changes over a step of the parameters' size. If not, they are far below their units."""
        downhill = [-part / start.steepest for part in start.gradient]
        direction = self._bounds.project(start.values, downhill) if self._bounds else downhill
        [slope], (direction,) = compute_vectors([dot(start.gradient, direction)], direction)
        trial = self._probe(replace(start, slope=float(slope)), direction, _FIRST_CHANGE * start.size)
        return not (math.isfinite(trial.loss) and abs(trial.slope - slope) < _UNSETTLED * -slope)

    def _negligible_falls(self, point: Point) -> tuple[float, float]:
        """The fall in the loss that the tolerance allows, and that which rounding hides."""
        least = self._options["tolerance_change"] * min(1, self.progress.loss_scale)
        return least, _ROUNDING * _precision(point) * abs(point.loss)

    def _move_unscaled(self, start: Point) -> Point | None:
        """A better point, if some elements have stood still only because nothing told of their units.

        They began at zero, and their gradient has not fallen. One trial moves each by as much as should lower the loss
        a little, which takes no unit.
        """
        if not (self._bounds and (peaks := self.progress.peaks)):
            return None
        fall = _OFF_SCALE * max(self._negligible_falls(start))
        downhill = self._bounds.project(start.values, [-part for part in start.gradient])
        stalled = [abs(part) > _UNSETTLED * peak for part, peak in zip(downhill, peaks, strict=True)]
        direction = [where(mask, fall / part, 0) for mask, part in zip(stalled, downhill, strict=True)]
        tried = [where(mask, math.inf, peak) for mask, peak in zip(stalled, peaks, strict=True)]
        numbers, (direction, tried) = compute_vectors([total(stalled), largest(direction)], direction, tried)
        count, reach = map(float, numbers)
        if not 0 < reach < math.inf:
            return None
        start = replace(start, t=0.0, slope=-fall * count)
        trial = self._probe(start, direction, 1 / count)
        if not trial.loss < start.loss - fall / 2:
            self.progress = replace(self.progress, peaks=tried)
            return None
        line = _Line(direction, start.slope, reach, 10 * trial.t, fall, must_search=True)
        point = min(trial, self._search(start, line), key=lambda each: each.loss)
        self._note_step(start, point, line)
        if diagonal := (history := self.progress.history).diagonal:
            # The step has shown their scale: at its rate, the slope would vanish this far along.
            length = point.t / max(1 - point.slope / start.slope, 1 / _OFF_SCALE)
            parts = zip(direction, start.gradient, diagonal, strict=True)
            diagonal = compute_vectors((), [where(d == 0, old, -length * d / g) for d, g, old in parts])[1][0]
            self.progress = replace(self.progress, history=replace(history, diagonal=diagonal))
        return point

    def _line(self, point: Point) -> _Line:
        direction, history = self._direction(point)
        wanted = [dot(point.gradient, direction), largest(direction), total(map(abs, real_parts(direction)))]
        peaks = [
            maximum(peak, abs(part)) for peak, part in zip(self.progress.peaks or (), point.gradient, strict=False)
        ]
        numbers, (direction, peaks) = compute_vectors(wanted, direction, peaks)
        slope, reach, length = map(float, numbers)
        if not math.isfinite(slope):
            raise GradientError("LBFGS: the square of the gradient overflows; scale the loss down, or use float64")
        t, expected, must_search = 1 if self.progress.n_iter else 1 / max(1, length), -slope, bool(self._bounds)
        if not len(history.sy) and slope:
            # The gradient is not in the parameters' units. These lengths are: that at which the loss would reach
            # zero, and that at which the parameters would change by a fair share.
            lengths = [each for each in (abs(point.loss / slope), _FIRST_CHANGE * point.size / reach) if each] or [t]
            if self._bounds or min(lengths) > t * _OFF_SCALE or max(lengths) < t / _OFF_SCALE:
                t, expected, must_search = min(lengths), -slope * max(lengths), True
        self.progress = replace(
            self.progress, history=history, last=None, n_iter=self.progress.n_iter + 1, peaks=peaks or None
        )
        return _Line(direction, slope, reach, float(self._options["lr"] * t), expected, must_search)

    def _direction(self, point: Point) -> tuple[Vector, CurvatureHistory]:
        """The direction, not yet computed, and the history with the latest step in it."""
        bounds, history, last = self._bounds, self.progress.history, self.progress.last
        gradient = free = point.gradient
        if bounds:
            # Parameters that a gradient step would carry to a bound take just that step. The history steers
            # the others (Bertsekas's two-metric projection). With no history, that step has no length.
            downhill = history.first_estimate(gradient)
            ahead = [x + d for x, d in zip(point.values, downhill, strict=True)] if len(history.sy) else point.values
            held = bounds.blocked_mask(ahead, downhill)
            free = zero_where(held, gradient)
        if last:
            change = _difference(gradient, last[1])
            if bounds:  # what stays at a bound says nothing of the curvature among the rest
                change = zero_where([mask & (part == 0) for mask, part in zip(held, last[0], strict=True)], change)
            # Only a search makes it safe to learn from steps that are near the rounding error.
            unit = abs(point.loss) if bounds or self._options["line_search_fn"] else self.progress.loss_scale
            history, dots = history.with_pair(last[0], change, free, _LEAST_CURVATURE * min(1, unit))
            if bounds and history.seen > self.progress.history.seen:
                history = history.with_diagonal_updated(last[0], change, point.values)
        else:
            dots = history.dots(free)
        direction = history.direction(free, dots)
        if bounds:
            direction = bounds.project(point.values, list(map(where, held, downhill, direction)))
        return direction, history

    def _search(self, start: Point, line: _Line) -> Point:
        budget = max(self._options["max_eval"] - self._evaluations, _FEWEST_TRIALS if line.must_search else 0)
        budget = min(budget, _MOST_BOUNDED_TRIALS) if self._bounds else budget
        return strong_wolfe(partial(self._probe, start, line.direction), start, line.t, line.reach, budget)

    def _note_step(self, start: Point, point: Point, line: _Line) -> None:
        step = _difference(point.values, start.values) if self._bounds else [point.t * part for part in line.direction]
        self.progress = replace(self.progress, last=(step, start.gradient))

    def _clear_history(self) -> None:
        history = CurvatureHistory.empty(self._options["history_size"], self._parameters)
        self.progress = replace(self.progress, history=history)

    def _along(self, start: Point, direction: Vector, t: float) -> Vector:
        values = [(x + t * d).astype(x.dtype) for x, d in zip(start.values, direction, strict=True)]
        return self._bounds.clip(values) if self._bounds else values

    def _probe(self, start: Point, direction: Vector, t: float) -> Point:
        """The point at step length `t`. Its loss is infinite if the model cannot be evaluated there."""
        try:
            point = self._measure(start, direction, t)
        except (np.linalg.LinAlgError, FloatingPointError):
            point = replace(start, loss=math.inf, t=t)
        self._failures += not math.isfinite(point.loss)
        return point

    def _measure(self, start: Point, direction: Vector, t: float) -> Point:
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
        self._evaluations += 1
        with enable_grad():
            result = self._closure()
        if result is None or np.prod(np.shape(result)) != 1:
            raise ArgumentError(f"LBFGS: the closure must return the loss, one number, but returned {result!r}")
        if all(parameter.grad is None for parameter in self._parameters):
            raise GradientError("LBFGS: no parameter has a gradient; the closure must call backward() on the loss")
        self.first_loss = self.first_loss if self._evaluations > 1 else result

        gradient = [to_accumulator_dtype(zeros_like(p) if p.grad is None else p.grad) for p in self._parameters]
        free = self._bounds.project(values, [-part for part in gradient]) if self._bounds else gradient
        loss = result if isinstance(result, Tensor) else Tensor(node_of(result))
        wanted = [loss, largest(gradient), largest(free), largest(values)]
        wanted += [measure(gradient) for measure in measures.values()]
        numbers, (values, gradient) = compute_vectors(wanted, values, gradient)
        value, _, steepest, size, *rest = scalars = [number.item() for number in numbers]
        value = value if all(map(math.isfinite, scalars)) else math.inf
        return Point(values, gradient, value, steepest, size, **dict(zip(measures, rest, strict=True)))

    def _move_to(self, values: Vector) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter._point_at(parameter._fit(value._node))


def _precision(point: Point) -> float:
    return max(float(np.finfo(part.dtype).eps) for part in point.values)


def _difference(a: Vector, b: Vector) -> Vector:
    return [x - y for x, y in zip(a, b, strict=True)]
