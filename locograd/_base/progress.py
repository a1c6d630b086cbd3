"""Progress bars. Work only updates a count; one background thread draws, once the work has lasted two seconds."""

import contextvars
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, Self, TypeVar

from locograd._base.markup import element
from locograd._base.modes import ModeScope
from locograd._base.settings import setting

_Item = TypeVar("_Item")
_DELAY = 2.0  # seconds before anything is shown
_TICK = 0.25
_BETWEEN_LINES = 30.0  # of a log

_lock = threading.RLock()
_open: list["ProgressIndicator"] = []
_drawing_thread: threading.Thread | None = None


class ProgressIndicator(ModeScope):
    """A context manager that shows how many of `total` units are `done`. Only the outermost open one is shown.

    It is a live bar in a terminal or a notebook, and a line now and then anywhere else.
    """

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0, *, hidden: bool = False) -> None:
        super().__init__()
        self.label, self.total, self.unit, self.done, self.note = label, total, unit, done, ""
        self.stays = False  # whether the finished bar is left on the screen
        self._hidden, self._first = hidden, done
        self._bar: _NotebookBar | _TerminalBar | None = None
        self._logged: float | None = None
        self._is_open = False

    def measure(self) -> None:
        """Bring the figures up to date, without waiting. It is called before each drawing."""

    def over(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Counts each item once the next is asked for."""
        for item in items:
            yield item
            self.done += 1

    def __enter__(self) -> Self:
        self._began, self._context = time.monotonic(), contextvars.copy_context()  # by which Jupyter knows the cell
        self._handled = id(sys.exception())
        self._enter([(self, "_is_open", True)], self._begin, self._end)
        return self

    def _begin(self) -> None:
        global _drawing_thread
        with _lock:
            if _drawing_thread is None or not _drawing_thread.is_alive():
                _drawing_thread = threading.Thread(target=_draw_until_idle, name="locograd-progress", daemon=True)
                _drawing_thread.start()
            _open.append(self)

    def _end(self) -> None:
        with _lock, suppress(OSError, ValueError):  # a closed stream must not fail the work
            _open.remove(self)
            if self._bar is not None:
                self._update_bar()
                self._bar.close(self.stays)
            elif self._logged is not None:
                has_failed = id(sys.exception()) != self._handled
                self._log(f"{self.label}: {'stopped' if has_failed else 'finished'} after {self._seconds():.0f} s")

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _draw(self) -> None:
        if self._hidden or self._seconds() < _DELAY or not setting("progress"):
            return
        if _in_notebook() or sys.stderr.isatty():
            self.measure()
            self._update_bar()
            return
        # Figures from workers arrive a tick after they are asked for.
        due = _DELAY + _TICK if self._logged is None else self._logged + _BETWEEN_LINES
        if self._seconds() >= due - 2 * _TICK:
            self.measure()
        if self._seconds() >= due:
            self._logged = self._seconds()
            count = f"{self.done:,} of {self.total:,}" if self.total else f"{self.done:,}"
            parts = (f"{self.label}: {count} {self.unit}s after {self._logged:.0f} s", self.note)
            self._log(", ".join(filter(None, parts)))

    def _update_bar(self) -> None:
        self._bar = self._bar or (_NotebookBar() if _in_notebook() else _TerminalBar())
        self._bar.show(self)

    def _text(self, bar: str, width: int | None = None) -> str:
        """A line, in which `bar` is tqdm's format for the bar itself."""
        from tqdm import tqdm

        figures = "{n_fmt}/{total_fmt} {unit}s [{elapsed}<{remaining}{postfix}]"
        form = f"{{percentage:3.0f}}%{bar} {figures}" if self.total else "{n_fmt} {unit}s [{elapsed}{postfix}]"
        style: dict[str, Any] = {
            "bar_format": "{desc}: " + form,
            "unit": self.unit,
            "unit_scale": (self.total or 0) > 10**6,
        }
        style["ascii"] = "utf" not in (sys.stderr.encoding or "").lower()
        timing = {"elapsed": self._seconds(), "initial": self._first}
        return str(
            tqdm.format_meter(
                self.done, self.total, ncols=width, prefix=self.label, postfix=self.note, **timing, **style
            )
        )

    def _log(self, line: str) -> None:
        print(f"locograd: {line}", file=sys.stderr, flush=True)


class _TerminalBar:
    """A bar on the last line of standard error, redrawn in place."""

    _width = 0

    def show(self, indicator: ProgressIndicator) -> None:
        self._width = shutil.get_terminal_size().columns - 1
        print("\r" + indicator._text("|{bar}|", self._width).ljust(self._width), end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)

    def close(self, stays: bool) -> None:
        if stays:
            print(file=sys.stderr)
        else:
            self.clear()


class _NotebookBar:
    """A bar in a Jupyter output, replaced in place. It needs no widgets; a saved notebook has only its last state."""

    def __init__(self) -> None:
        self._display = import_module("IPython.display").DisplayHandle()
        self._send = self._display.display

    def show(self, indicator: ProgressIndicator) -> None:
        text, style = indicator._text(""), "width:200px;margin-right:10px;vertical-align:middle"
        extent = {"value": indicator.done, "max": indicator.total} if indicator.total else {}
        html = element("div", element("progress", style=style, **extent), text, style="font-size:13px")
        self._send({"text/plain": text, "text/html": str(html)}, raw=True)
        self._send = self._display.update

    def clear(self) -> None:
        pass

    def close(self, stays: bool) -> None:
        if not stays:
            self._display.update({"text/plain": "", "text/html": ""}, raw=True)


def advance_progress(unit: str, count: int) -> None:
    """Add to the innermost open indicator that counts in `unit`."""
    for indicator in [indicator for indicator in _open if indicator.unit == unit][-1:]:
        indicator.done += count


def print_progress(line: str) -> None:
    """Print a line of progress, above the bar if there is one."""
    if setting("progress"):
        with _lock:
            if _open and _open[0]._bar is not None:
                _open[0]._bar.clear()
            # Jupyter shows standard error as if it were a failure.
            print(line, file=sys.stdout if _in_notebook() else sys.stderr, flush=True)


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel.")


def _draw_until_idle() -> None:
    global _drawing_thread
    closing: list[ProgressIndicator] = []
    while True:
        time.sleep(_TICK)
        with _lock:
            for indicator in closing:  # if it is still listed after a tick, Ctrl-C came as it was closing
                indicator._end()
            closing = [indicator for indicator in _open if not indicator._is_open]
            if not _open:
                _drawing_thread = None
                return
            with suppress(OSError, ValueError):
                _open[0]._context.run(_open[0]._draw)
