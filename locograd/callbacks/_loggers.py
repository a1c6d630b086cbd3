"""Callbacks that keep a file equal to a run's history. They have no state, so whatever restores that restores them."""

import csv
import io
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._io.common.atomic import atomic_write, make_folders
from locograd.callbacks._base import Callback
from locograd.callbacks._events import FIRST_EVENTS, as_record, read_events, scalar_event
from locograd.callbacks._paths import local_path, set_aside

_SUFFIX = ".locograd"
_LONGEST_LINE = 1 << 20


class _Logger(Callback):
    """A later callback may add to an epoch's figures, so those are looked at again as the next epoch begins."""

    waits = False
    _log: "_CSVLog | _EventLog"

    def on_train_begin(self, run: Any) -> None:
        self._log.begin(run.history)
        self._log.rewrite(run.history)

    def on_epoch_begin(self, run: Any) -> None:
        self._log.update(run.history)

    def on_step_end(self, run: Any) -> None:
        self._log.update(run.history)

    def on_epoch_end(self, run: Any) -> None:
        self._log.update(run.history)

    def on_train_end(self, run: Any) -> None:
        self._log.end(run.history)

    def on_train_abort(self, run: Any) -> None:
        self._log.end(run.history)


class CSVLogger(_Logger):
    """Writes a row for each epoch, with its number from 1 and its figures.

    A run that resumes drops the rows after its checkpoint, so none comes twice. Another run's log is moved
    to a folder ``earlier-1`` beside it.

    Parameters
    ----------
    path : path
    interval : {"epoch", "step"}
        With "step", there is a row for each step instead, with its number and its loss.
    """

    def __init__(self, path: Any, *, interval: str = "epoch") -> None:
        if interval not in ("epoch", "step"):
            raise ArgumentError(f"CSVLogger: interval is 'epoch' or 'step', not {interval!r}")
        self.path = local_path(self, path)
        self._log = _CSVLog(self.path, interval)


class TensorBoardLogger(_Logger):
    """Writes an event file for TensorBoard in `folder`: ``step/loss``, and ``epoch/loss`` and the other figures.

    A run that resumes drops the events after its checkpoint, so none comes twice. Another run's file
    is moved to a subfolder ``earlier-1``. It does not need TensorBoard.
    """

    def __init__(self, folder: Any) -> None:
        self.folder = local_path(self, folder)
        self._log = _EventLog(self.folder)


class _CSVLog:
    def __init__(self, path: Path, interval: str) -> None:
        self._path, self._interval = path, interval
        self._is_open = False
        self._names: list[str] = []
        self._rows, self._last_start, self._last = 0, 0, b""  # the last row's place in the file, and its text

    def begin(self, history: Any) -> None:
        """A log is this run's if it begins with the same loss."""
        make_folders(self._path.parent)
        if not self._path.exists() or not self._path.stat().st_size:
            return
        with self._path.open(encoding="utf-8-sig", errors="replace") as file:
            header, first = (file.readline(_LONGEST_LINE).rstrip().split(",")[:2] for _ in range(2))
        if header != [self._interval, "loss"]:
            raise ArgumentError(f"{self._path} is not a log by {self._interval}, so it is left alone; choose another")
        if first not in ([""], *(["1", repr(row.get("loss"))] for row in self._rows_from(history, 0)[:1])):
            set_aside([self._path])

    def rewrite(self, history: Any) -> None:
        rows = self._rows_from(history, 0)
        self._names = list(dict.fromkeys(["loss", *(name for row in rows for name in row)]))
        lines = [_line([self._interval, *self._names]), *self._lines(rows, 0)]
        with atomic_write(self._path) as draft:
            draft.write_bytes(b"".join(lines))
        self._is_open = True
        self._note(len(rows), sum(map(len, lines)), lines[-1] if rows else b"")

    def update(self, history: Any) -> None:
        """Only the last row can have changed."""
        first = max(self._rows - 1, 0)
        rows = self._rows_from(history, first)
        if first + len(rows) < self._rows or any(name not in self._names for row in rows for name in row):
            self.rewrite(history)
        elif (text := b"".join(lines := self._lines(rows, first))) != self._last:
            if not self._path.exists():
                self.rewrite(history)
                return
            with self._path.open("r+b") as file:
                file.seek(self._last_start)
                file.write(text)
                file.truncate()
            self._note(first + len(rows), self._last_start + len(text), lines[-1])

    def end(self, history: Any) -> None:
        """Steps that were taken again, on other workers, may have rounded otherwise."""
        if self._is_open:
            self.rewrite(history)
            self._is_open = False

    def _note(self, rows: int, size: int, last: bytes) -> None:
        self._rows, self._last_start, self._last = rows, size - len(last), last

    def _rows_from(self, history: Any, first: int) -> Sequence[Mapping[str, Any]]:
        if self._interval == "step":
            return [{"loss": loss} for loss in history.losses[first:]]
        return list(history.epochs[first:])

    def _lines(self, rows: Sequence[Mapping[str, Any]], first: int) -> list[bytes]:
        return [_line([number, *map(row.get, self._names)]) for number, row in enumerate(rows, first + 1)]


def _line(values: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, values))
    return text.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if (number := _as_number(value)) is not None:
        return number
    return "'" * str(value).startswith(tuple("=+-@\t\r")) + str(value)  # a spreadsheet would run it as a formula


def _as_number(value: Any) -> float | None:
    is_number = hasattr(value, "__float__") and getattr(value, "size", 1) == 1 and not isinstance(value, str)
    return float(value.item() if hasattr(value, "item") else value) if is_number else None


class _EventLog:
    """A running TensorBoard reads a file only onwards. So where the history has changed, a new file takes its place."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder
        self._is_open = False
        self._steps = self._epochs = 0
        self._last: list[bytes] = []  # the events of the last epoch

    def begin(self, history: Any) -> None:
        """A log is this run's if it begins with the same loss."""
        make_folders(self._folder)
        found = {event for path in self._files() for event, _ in read_events(path.read_bytes())}.difference(
            FIRST_EVENTS
        )
        if found and not (history.losses and scalar_event("step/loss", 1, history.losses[0]) in found):
            set_aside(self._files())

    def rewrite(self, history: Any) -> None:
        """Events that stay keep their times."""
        earlier = {path: path.read_bytes() for path in self._files()}
        stamps = {event: stamp for content in earlier.values() for event, stamp in read_events(content)}
        events = [*FIRST_EVENTS, *_events_from(history, 0, 0)]
        content = b"".join(as_record(event, stamps.get(event)) for event in events)
        sizes = list(map(len, earlier.values()))
        if stamps.keys() == set(events) and sum(sizes) == sizes[-1] == len(content):
            self._path = list(earlier)[-1]
        else:
            draft, (seconds, rest) = self._folder / f".events{_SUFFIX}", divmod(time.time_ns(), 10**9)
            draft.write_bytes(content)
            self._path = draft.rename(self._folder / f"events.out.tfevents.{seconds}.{rest:09}{_SUFFIX}")
            for path in earlier:
                path.write_bytes(b"")  # a TensorBoard whose file is deleted never goes on to the next
        self._is_open = True
        self._note(history)

    def update(self, history: Any) -> None:
        events = _events_from(history, self._steps, max(self._epochs - 1, 0))
        is_behind = len(history.losses) < self._steps or not set(self._last) <= set(events)
        if is_behind or not self._path.exists():
            self.rewrite(history)
        elif new := [event for event in events if event not in self._last]:
            with self._path.open("ab") as file:
                file.write(b"".join(map(as_record, new)))
            self._note(history)

    def end(self, history: Any) -> None:
        """Steps that were taken again, on other workers, may have rounded otherwise."""
        if self._is_open:
            self.update(history)
            self.rewrite(history)
            self._is_open = False

    def _note(self, history: Any) -> None:
        self._steps, self._epochs = len(history.losses), len(history.epochs)
        self._last = _events_from(history, self._steps, max(self._epochs - 1, 0))

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"events.out.tfevents.*{_SUFFIX}"))


def _events_from(history: Any, step: int, epoch: int) -> list[bytes]:
    events = [scalar_event("step/loss", number, loss) for number, loss in enumerate(history.losses[step:], step + 1)]
    for number, figures in enumerate(history.epochs[epoch:], epoch + 1):
        values = ((name, _as_number(value)) for name, value in figures.items())
        events += [scalar_event(f"epoch/{name}", number, value) for name, value in values if value is not None]
    return events
