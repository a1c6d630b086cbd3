"""Finds a stage's *anchor*: a dominant chunked value, such as a sharded weight or its gradient, that must not move."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from locograd._base.chunks import chunk_count
from locograd._plan.grid import Grid, View, dims_of
from locograd._plan.partition.stage import Fetched, Stage, Use

_WORTH_IDLE_LOCALES = 4  # times larger than its rivals, an anchor holds the work even if it has few chunks


class Reader(NamedTuple):
    """How the first stage that fetches an export sees it."""

    grid: Grid
    view: View


def anchor_of(stage: Stage, readers: Mapping[Use, Reader], locales: int) -> Fetched | Use | None:
    """The input or export that decides where each point runs, if one is larger than all that are chunked otherwise.

    With one dimension there is nothing to choose between.
    """
    inputs = [fetched for fetched in stage.fetched if fetched.node.spec.is_chunked and dims_of(fetched.view)]
    if len(stage.grid.dims) < 2 or not inputs:
        return None
    loads = [use for use in stage.operands if use.node.op.reads_storage]
    exports = [use for use in stage.exports if use in readers and dims_of(readers[use].view)]
    candidates: list[Fetched | Use] = [*(item for item in inputs if not item.node.form.is_partial), *exports]
    if not candidates:
        return None
    anchor = max(candidates, key=_nbytes)
    dims = dims_of(anchor.view)
    rivals: list[Fetched | Use] = [*inputs, *loads]
    if isinstance(anchor, Fetched):
        values: list[Fetched | Use] = [*inputs, *stage.exports]
        rivals = [*(item for item in values if dims_of(item.view) != dims), *loads]
        chunks = chunk_count(anchor.node.spec.edges)
    else:
        grid, view = readers[anchor]
        chunks = prod(len(grid.dims[dim]) - 1 for dim in dims_of(view))
    margin = 1 if chunks >= locales else _WORTH_IDLE_LOCALES
    return anchor if rivals and _nbytes(anchor) > margin * max(map(_nbytes, rivals)) else None


def _nbytes(value: Fetched | Use) -> int:
    return value.node.spec.nbytes
