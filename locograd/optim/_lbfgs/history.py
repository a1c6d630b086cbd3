"""The recent steps and changes of the gradient, from which L-BFGS estimates the inverse Hessian.

The vectors stay on the locales, and the client keeps only their dot products. The two-loop recursion then
works on coefficients, so a direction costs two round trips however long the history is, or four with a diagonal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT64, INT64, accumulator
from locograd._functions.elementwise import add, fmin, maximum, where
from locograd._functions.manipulation import stack
from locograd._graph import Spec
from locograd._ops.layout import layout_like
from locograd._ops.linalg.contract import contract
from locograd._ops.movement.shape import along_axis, fill_with
from locograd._ops.sources import iota, literal
from locograd._tensor.tensor import Tensor
from locograd.optim._lbfgs.vectors import Vector, compute_vectors, dot, largest, total

_PAGE_BYTES = 32 << 20  # of the steps in a page, which is copied whenever a pair is written to it
_TALLEST_PAGE = 16
_SAME_UNITS = 30  # the factor within which the sizes of elements say nothing of their units
_LEAST_KEPT = 1e-3  # the share of an element's curvature that outlasts an update of the diagonal


@dataclass(frozen=True)
class CurvatureHistory:
    """An immutable ring buffer of `size` pairs, each a step ``s`` and the change ``y`` of the gradient over it.

    `height` pairs share a page, which for each parameter is one tensor: the steps, then the changes, along a
    new first axis. Graphs differ only in their number of pages, so plans are found again.
    """

    size: int
    height: int
    sy: Array  # the dot products, oldest pair first; only the upper triangle is known or needed
    yy: Array
    seen: int = 0
    pages: tuple[Vector, ...] = ()
    diagonal: Vector | None = None  # the estimate that the pairs correct, in place of `scale`

    @staticmethod
    def empty(size: int, parameters: Vector) -> "CurvatureHistory":
        fitting = _PAGE_BYTES // max(1, sum(parameter.nbytes for parameter in parameters))
        return CurvatureHistory(size, max(1, min(size, fitting, _TALLEST_PAGE)), np.empty((0, 0)), np.empty((0, 0)))

    @property
    def scale(self) -> float:
        """The inverse curvature along the last step."""
        return float(self.sy[-1, -1] / self.yy[-1, -1]) if len(self.sy) else 1.0

    def with_pair(self, s: Vector, y: Vector, gradient: Vector, least: float) -> tuple["CurvatureHistory", Array]:
        """This with another pair, if its product is above `least`, and the result's `dots` with `gradient`."""
        number, row = divmod(self.seen % self.size, self.height)
        old = self.pages[number] if number < len(self.pages) else [self._blank(part) for part in gradient]
        page = [self._write_pair(*parts, row) for parts in zip(old, s, y, strict=True)]
        pages = [page, *self.pages[:number], *self.pages[number + 1 :]]  # the new one first, wherever it belongs
        wanted = [dot(s, y), *(_dots(item, vector) for vector in (y, gradient) for item in pages)]
        (curvature, *dots), (page,) = compute_vectors(wanted, page)
        if not curvature > least:
            return self, self.dots(gradient)

        kept = slice(1, None) if len(self.sy) == self.size else slice(None)
        sy, yy = (np.pad(products[kept, kept], (0, 1)) for products in (self.sy, self.yy))
        grown = replace(
            self, sy=sy, yy=yy, seen=self.seen + 1, pages=(*self.pages[:number], page, *pages[number + 1 :])
        )
        with_y, with_gradient = (
            grown._by_age([*rest[:number], first, *rest[number:]])
            for first, *rest in (dots[: len(pages)], dots[len(pages) :])
        )
        sy[:, -1], yy[:, -1], yy[-1] = with_y[0], with_y[1], with_y[1]
        return (grown, with_gradient) if 0 < yy[-1, -1] < np.inf else (self, self.dots(gradient))

    def dots(self, gradient: Vector) -> Array:
        """The products of the steps, and of the changes, with `gradient`."""
        return self._by_age(compute_vectors([_dots(page, gradient) for page in self.pages])[0] if self.pages else [])

    def direction(self, gradient: Vector, dots: Array) -> Vector:
        """Minus the estimated inverse Hessian times `gradient`, not yet computed."""
        alpha, scale = self._first_loop(dots[0]), self.scale
        if self.diagonal is None:
            of_s = self._second_loop(alpha, -scale * (dots[1] + self.yy @ alpha))
            return self._plus_pairs(self.first_estimate(gradient), of_s, -scale * alpha)
        start = self.first_estimate(self._plus_pairs(gradient, 0, alpha))
        by_page, (start,) = compute_vectors([_dots(page, start) for page in self.pages], start)
        return self._plus_pairs(start, self._second_loop(alpha, self._by_age(by_page)[1]), 0)

    def first_estimate(self, gradient: Vector) -> Vector:
        """The `direction` that the estimate gives before the pairs correct it."""
        if self.diagonal is None:
            return [-self.scale * part for part in gradient]
        return [-d * part for d, part in zip(self.diagonal, gradient, strict=True)]

    def with_diagonal_updated(self, s: Vector, y: Vector, values: Vector) -> "CurvatureHistory":
        """This, whose newest pair that is, with the diagonal scaled to the pair and given the BFGS update.

        See Gilbert and Lemaréchal (1989). Elements of different units each come to a scale of their own.
        """
        curvature, old = float(self.sy[-1, -1]), self.diagonal or self._first_diagonal(s, values)
        factor = curvature / dot([d * b for d, b in zip(old, y, strict=True)], y)
        old = [factor.astype(d.dtype) * d for d in old]
        terms = [a / d * a for a, d in zip(s, old, strict=True)]
        whole, new = total(terms), []
        for d, term, b in zip(old, terms, y, strict=True):
            # Rounding may cancel the first term, and an element that never moves drifts with the scale of the rest.
            inverse = maximum(1 - term / whole.astype(d.dtype), _LEAST_KEPT) / d + b / curvature * b
            limits = np.finfo(d.dtype)
            low, high = self.scale * float(limits.eps) ** 2, self.scale / float(limits.eps) ** 2
            new.append(fmin(maximum(1 / inverse, max(low, float(limits.tiny))), min(high, float(limits.max))))
        return replace(self, diagonal=compute_vectors((), new)[1][0])

    def _first_diagonal(self, s: Vector, values: Vector) -> Vector:
        """`scale`, raised for elements far larger than those that the step moved.

        In their units the gradient is tiny, so they would never move enough to show their curvature. An estimate
        that is too large is soon corrected.
        """
        reach = largest(s)
        weights = [(a / reach.astype(a.dtype)) ** 2 for a in s]
        moved = total(w * (abs(x) + abs(a)) for w, x, a in zip(weights, values, s, strict=True)) / total(weights)
        return [self.scale * maximum(abs(x) / (_SAME_UNITS * moved).astype(x.dtype), 1) ** 2 for x in values]

    def _first_loop(self, with_s: Array) -> Array:
        alpha = np.zeros(len(self.sy))
        for i in reversed(range(len(alpha))):
            alpha[i] = -(with_s[i] + self.sy[i, i + 1 :] @ alpha[i + 1 :]) / self.sy[i, i]
        return alpha

    def _second_loop(self, alpha: Array, with_start: Array) -> Array:
        of_s = np.zeros(len(alpha))
        for i in range(len(alpha)):
            of_s[i] = alpha[i] - (with_start[i] + self.sy[:i, i] @ of_s[:i]) / self.sy[i, i]
        return of_s

    def _plus_pairs(self, vector: Vector, of_s: Array | float, of_y: Array | float) -> Vector:
        """`vector` plus these multiples of the steps and of the changes."""
        weights = np.zeros((len(self.pages), 2, self.height))
        numbers, rows = self._places()
        weights[numbers, 0, rows], weights[numbers, 1, rows] = of_s, of_y
        result = list(vector)
        for page, of_rows in zip(self.pages, weights, strict=True):
            for i, part in enumerate(page):
                axes = tuple(range(part.ndim))
                term = contract(literal(of_rows.ravel(), part.dtype), (0,), part._node, axes, axes[1:])
                result[i] = result[i] + Tensor(term)
        return result

    def pairs(self, position: int) -> dict[str, list[Tensor]]:
        """One parameter's steps and changes, oldest first."""
        places = list(zip(*(indices.tolist() for indices in self._places()), strict=True))
        return {
            name: [self.pages[number][position][offset + row] for number, row in places]
            for name, offset in (("steps", 0), ("changes", self.height))
        }

    def with_saved_pairs(self, pairs: Sequence[Mapping[str, Any]], parameters: Vector) -> "CurvatureHistory":
        """A copy of this, whose products are already set, with each parameter's saved `pairs` in their pages."""
        age = {place: i for i, place in enumerate(zip(*self._places(), strict=True))}
        pages = []
        for number in range(-(-len(self.sy) // self.height)):
            page = []
            for saved, parameter in zip(pairs, parameters, strict=True):
                blank = self._blank(parameter)
                rows = [
                    saved[name][age[number, row]] if (number, row) in age else blank[0]
                    for name in ("steps", "changes")
                    for row in range(self.height)
                ]
                page.append(Tensor(blank._fit(stack(rows)._node)))
            pages.append(compute_vectors((), page)[1][0])
        return replace(self, pages=tuple(pages))

    def _places(self) -> tuple[Array, Array]:
        """The page and the row of each pair, oldest first."""
        return np.divmod(np.arange(self.seen - len(self.sy), self.seen) % self.size, self.height)

    def _by_age(self, by_page: Sequence[Array]) -> Array:
        numbers, rows = self._places()
        return np.reshape(by_page, (-1, 2, self.height))[numbers, :, rows].T

    def _blank(self, like: Tensor) -> Tensor:
        rows, spec = 2 * self.height, like._node.spec
        return Tensor(
            fill_with(0, Spec.of((rows, *spec.shape), accumulator(spec.dtype), ((rows,), *spec.chunks), spec.locales))
        )

    def _write_pair(self, page: Tensor, s: Tensor, y: Tensor, row: int) -> Tensor:
        rows = Tensor(along_axis(iota(len(page)), 0, page.ndim)) - Tensor(literal(row, INT64))
        return Tensor(layout_like(where(rows == 0, s, where(rows == self.height, y, page))._node, page._node.spec))


def _dots(page: Vector, vector: Vector) -> Tensor:
    terms = []
    for rows, part in zip(page, vector, strict=True):
        axes = tuple(range(rows.ndim))
        terms.append(Tensor(contract(rows._node, axes, part.conj()._node, axes[1:], (0,))).real.astype(FLOAT64))
    return reduce(add, terms)
