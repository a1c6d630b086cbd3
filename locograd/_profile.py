"""Where the time goes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from locograd._errors import ArgumentError
from locograd._runtime.stopwatch import OPEN, Account, Stopwatch


class Row(NamedTuple):
    """The seconds that a locale spent on an op and on its gradient, and in how many calls of kernels."""

    op: str
    locale: str
    forward: float
    backward: float
    calls: int


class Profile:
    """What `profile` gives. Print it, or read its `rows`."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    @property
    def rows(self) -> list[Row]:
        """One for each op and locale, the costliest first."""
        self._stopwatch.collect()
        totals, rows = self._stopwatch.totals, []
        for op, locale in dict.fromkeys(account[:2] for account in totals):
            forward, backward = (totals.get(Account(op, locale, flag), (0, 0.0)) for flag in (False, True))
            rows.append(Row(op, locale, forward[1], backward[1], forward[0] + backward[0]))
        return sorted(rows, key=lambda row: -row.forward - row.backward)

    def table(self, limit: int | None = None) -> str:
        """The first `limit` rows as text, with the totals of all of them."""
        rows = self.rows
        if not rows:
            return "nothing was computed; tensors are lazy, so compute them or take a step inside the block"
        forward, backward = sum(row.forward for row in rows), sum(row.backward for row in rows)
        lines = [("op", "locale", "forward ms", "backward ms", "share", "calls")]
        for row in (*rows[:limit], Row("total", "", forward, backward, sum(row.calls for row in rows))):
            share = (row.forward + row.backward) / ((forward + backward) or 1)
            times = (f"{1000 * seconds:.2f}" for seconds in (row.forward, row.backward))
            lines.append((row.op, row.locale, next(times), next(times), f"{share:.0%}", str(row.calls)))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(line))
            for line in lines
        )

    def __repr__(self) -> str:
        return self.table()


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each op that is computed inside the block, forward and backward, on each locale.

    Examples
    --------
    >>> w = lg.ones((4, 4), requires_grad=True)
    >>> with lg.profile() as p:
    ...     (w @ w).sum().backward()
    ...     gradient = w.grad.compute()
    >>> [row.backward > 0 for row in p.rows if row.op == "contract"]
    [True]
    """
    if OPEN:
        raise ArgumentError("a profile is already being taken, and they do not nest")
    OPEN.append(stopwatch := Stopwatch())
    try:
        yield Profile(stopwatch)
    finally:
        OPEN.clear()
        if not stopwatch.close():
            warnings.warn("a cluster closed with its times; open lg.profile() inside the cluster's block", stacklevel=3)
