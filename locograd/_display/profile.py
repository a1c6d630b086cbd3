"""`lg.profile`: the time that each op takes on each locale, as rows and as a table."""

from collections.abc import Iterator
from typing import NamedTuple

from locograd._base.errors import ArgumentError, ClusterError
from locograd._base.markup import card, note, share_bar, table
from locograd._base.modes import ModeScope
from locograd._runtime.client.stopwatch import PROFILING, Stopwatch, TimingKey

_COLUMNS = ("op", "locale", "forward ms", "backward ms", "share", "calls")
_NOTHING = "nothing was computed; tensors are lazy, so compute them or take a step inside the block"
_MOST_SHOWN = 20  # rows, in a notebook


class Row(NamedTuple):
    """The seconds that a locale spent on an op and on its gradient, and in how many calls of kernels."""

    op: str
    locale: str
    forward: float
    backward: float
    calls: int


class Profile:
    """The timings of a `profile` block. Print it, or read its `rows`."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    @property
    def rows(self) -> list[Row]:
        """A `Row` for each op and locale, the costliest first."""
        self._stopwatch.collect()
        if not self._stopwatch.is_whole:
            raise ClusterError("a client closed with the times of its workers; open lg.profile() inside its block")
        totals, rows = self._stopwatch.totals, []
        for op, locale in dict.fromkeys(account[:2] for account in totals):
            forward, backward = (totals.get(TimingKey(op, locale, flag), (0, 0.0)) for flag in (False, True))
            rows.append(Row(op, locale, forward[1], backward[1], forward[0] + backward[0]))
        return sorted(rows, key=lambda row: -row.forward - row.backward)

    def table(self, limit: int | None = None) -> str:
        """The first `limit` rows as text, with the totals of all of them."""
        if not (rows := self.rows):
            return _NOTHING
        lines = [_COLUMNS, *(texts for texts, _ in _lines(rows, limit))]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(text.ljust(widths[i]) if i < 2 else text.rjust(widths[i]) for i, text in enumerate(line))
            for line in lines
        )

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        if not (rows := self.rows):
            return card("Profile", note(_NOTHING))
        *lines, (total, _) = _lines(rows, _MOST_SHOWN)
        shown = [*((*texts, share_bar(share)) for texts, share in lines), (*total, "")]
        rest = [note(f"The total includes {len(rows) - len(lines)} more rows.")] * (len(rows) > len(lines))
        return card("Profile", table(shown, (*_COLUMNS, ""), numbers=range(2, 6)), *rest)


def _lines(rows: list[Row], limit: int | None) -> Iterator[tuple[tuple[str, ...], float]]:
    """The texts and the share of the time of the first `limit` rows, and then of the total."""
    forward, backward = sum(row.forward for row in rows), sum(row.backward for row in rows)
    for row in (*rows[:limit], Row("total", "", forward, backward, sum(row.calls for row in rows))):
        share = (row.forward + row.backward) / ((forward + backward) or 1)
        times = (f"{1000 * seconds:.2f}" for seconds in (row.forward, row.backward))
        yield (row.op, row.locale, *times, f"{share:.0%}", str(row.calls)), share


class _Profiling(ModeScope):
    """The context manager that `profile` returns. While it is open, plans time their kernels."""

    def __enter__(self) -> Profile:  # type: ignore[override]
        if PROFILING.stopwatch:
            raise ArgumentError("a profile is already being taken, and they do not nest")
        result = Profile(stopwatch := Stopwatch())
        self._enter([(PROFILING, "stopwatch", stopwatch)], after=stopwatch.close)
        return result


def profile() -> ModeScope:
    """Time each op that is computed inside the block, forward and backward, on each locale.

    Returns
    -------
    context manager
        It gives the profile: print that, or call its ``table(limit=...)``. Its `rows` are the costliest first, and
        each has `op`, `locale`, `calls`, and the seconds `forward` and `backward`.

    Examples
    --------
    >>> w = lg.ones((4, 4), requires_grad=True)
    >>> with lg.profile() as p:
    ...     (w @ w).sum().backward()
    ...     gradient = w.grad.compute()
    >>> [row.backward > 0 for row in p.rows if row.op == "contract"]
    [True]
    """
    return _Profiling()
