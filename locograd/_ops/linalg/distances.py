"""Distances for nearest-neighbour search: a matrix product rules most pairs out, and the rest are computed exactly."""

from dataclasses import dataclass
from math import inf, nan

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Op, Signature, Spec
from locograd._ops.summation import batches

_FLOAT = np.finfo(np.float64)
_SAMPLE = 16  # rows that the origin is chosen from
CLOSE_COSINE = 0.5  # above this, one less the cosine is formed from the difference of the two unit vectors


@dataclass(frozen=True)
class NearDistances(Op):
    """Distances ``[q, b, l]`` from queries ``[q, columns]`` to blocks of data ``[b, l, columns]``, in float64.

    They are squared Euclidean ones or, for rows of length one or zero, `cosine` ones. Those that cannot be among the
    `count` smallest of their query and block are given as infinite.
    """

    count: int
    cosine: bool
    waits = real_only = True

    def signature(self, query: Spec, data: Spec) -> Signature:
        shape = (query.shape[0], *data.shape[:2])
        return Signature((("query", None), ("block", None, None)), ("query", "block", None), shape, data.dtype)

    def forward(self, xp: Namespace, query: Array, data: Array) -> Array:
        result = xp.empty((len(query), *data.shape[:2]), data.dtype)
        result.fill(inf)
        for number, block in enumerate(data):
            rows, columns = xp.divmod(xp.flatnonzero(self._may_be_near(xp, query, block)), len(block))
            for some in batches(len(rows), query.shape[1]):
                result[rows[some], number, columns[some]] = self._exact(xp, query[rows[some]], block[columns[some]])
        return result

    def _may_be_near(self, xp: Namespace, query: Array, block: Array) -> Array:
        """False only where a lower bound on the distance exceeds the upper bounds of `count` others."""
        if not self.cosine:  # the bounds are the tighter, the nearer the points are to the origin
            sample = xp.sort(block[:: -(-len(block) // _SAMPLE)], 0)
            middle = sample[len(sample) // 2]
            origin = xp.where(xp.isfinite(middle), middle, 0)
            query, block = query - origin, block - origin
        of_query, of_block = _squared_lengths(xp, query), _squared_lengths(xp, block)
        # Times two squared lengths, this bounds all rounding, that of the exact distance too.
        rounding = 2 * (query.shape[1] + 8) * float(_FLOAT.eps)
        bounds = xp.empty((len(query), len(block)), block.dtype)
        xp.matmul(-2 * query, block.T, out=bounds)  # a query's own length is left out: it changes no order
        bounds += (rounding + (not self.cosine)) * of_block
        limit = xp.partition(bounds, self.count - 1, -1)[:, self.count - 1]
        limit = limit + 2 * rounding * (of_query + self.cosine) + float(_FLOAT.tiny)
        bounds -= 2 * rounding * of_block
        return ~(bounds > limit[:, None])

    def _exact(self, xp: Namespace, x: Array, y: Array) -> Array:
        differences = x - y
        differences *= differences
        if not self.cosine:
            return differences.sum(1)
        cosines = (x * y).sum(1)
        return xp.where(cosines > CLOSE_COSINE, differences.sum(1) / 2, 1 - cosines)


def _squared_lengths(xp: Namespace, points: Array) -> Array:
    """NaN where a product might overflow, so that no pair with such a point is ruled out."""
    squares = xp.einsum("pc,pc->p", points, points)
    return xp.where(squares < float(_FLOAT.max) / 8, squares, nan)
