"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6), on scalars alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from locograd._tensor.tensor import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9
_NARROWEST = 1e-9  # change of any parameter across a bracket that is still worth searching; less for small ones
_LEAST_SHARE = 1e-3  # of the loss: a bracket across which it changes by more is always worth searching
_MOST_RETREATS = 100


@dataclass(frozen=True)
class Point:
    """A trial of the line search: the loss at step length `t` along a direction. The vectors stay on the locales."""

    values: list[Tensor]
    gradient: list[Tensor]
    loss: float  # infinite if it or the gradient is not finite
    steepest: float  # the largest gradient that no bound blocks
    size: float  # the largest of the values
    t: float = 0.0
    slope: float = 0.0
    promised: float = 0.0  # the change in the loss that the gradient at the start predicts
    bent: bool = False  # whether a bound has stopped some parameter on the way here


def strong_wolfe(probe: Callable[[float], Point], start: Point, t: float, reach: float, budget: int) -> Point:
    """The point to go to, trying `t` first and `budget` more. `reach` is the direction's largest element."""

    def falls(point: Point) -> bool:
        return point.loss <= start.loss + _DECREASE * min(point.promised, 0)

    def settles(point: Point) -> bool:
        # Past a bound the path has corners, and its lowest point may be one at which no slope is small.
        return point.bent or abs(point.slope) <= -_CURVATURE * start.slope

    narrowest = _NARROWEST * min(1, start.size or t * reach)
    if start.loss and start.slope:  # a far narrower one matters if the loss changes across it, as for a tiny element
        narrowest = min(narrowest, _LEAST_SHARE * abs(start.loss / start.slope) * reach)
    before, point, used = start, probe(t), 0
    while math.isfinite(point.loss):
        if used >= budget:
            return point if point.loss < start.loss else start
        if not falls(point) or (used > 1 and point.loss >= before.loss):
            break
        if settles(point):
            return point
        if point.slope >= 0:
            break
        further = _cubic_minimum(before, point, point.t + 0.01 * (point.t - before.t), 10 * point.t)
        before, point, used = point, probe(further), used + 1

    low, high = (before, point) if before.loss <= point.loss else (point, before)
    crept, retreats = False, 0
    while abs(high.t - low.t) * reach > narrowest and not math.isclose(high.t, low.t, rel_tol=1e-14):
        if math.isfinite(high.loss) or low is not start:
            if used >= budget:
                break
            used += 1
        elif (retreats := retreats + 1) > _MOST_RETREATS:  # these are free, or the step could never start
            break
        t, crept = _next_trial(low, high, crept)
        point = probe(t)
        if not falls(point) or point.loss >= low.loss:
            low, high = (low, point) if low.loss <= point.loss else (point, low)
        elif settles(point):
            return point
        else:
            low, high = point, low if point.slope * (high.t - low.t) >= 0 else high
    return low


def _next_trial(low: Point, high: Point, crept: bool) -> tuple[float, bool]:
    """The next step length between two points, and whether it is close to one of them: never twice in a row."""
    if not math.isfinite(high.loss):
        return low.t + 0.25 * (high.t - low.t), False
    left, right = sorted((low.t, high.t))
    t, margin = _cubic_minimum(low, high, left, right), 0.1 * (right - left)
    if min(right - t, t - left) >= margin:
        return t, False
    if crept or t in (left, right):
        return right - margin if right - t < t - left else left + margin, False
    return t, True


def _cubic_minimum(a: Point, b: Point, left: float, right: float) -> float:
    """Where the cubic with the losses and slopes of two points is least, kept between `left` and `right`."""
    a, b = sorted((a, b), key=lambda point: point.t)
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.t - a.t)
    try:
        root = math.sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # it has no minimum
        t = math.nan
    return min(max(t, left), right) if math.isfinite(t) else (left + right) / 2
