"""Saves checkpoints on a thread, one at a time, while their caller goes on."""

import threading
from contextvars import copy_context
from typing import Any

from locograd._io.checkpoint.snapshot import StateSnapshot
from locograd._io.checkpoint.writing import CheckpointWriter

_TICK = 0.1  # on Windows, a longer wait would hold up Ctrl-C


class _Save(threading.Thread):
    """A daemon, so that a save which was given up does not keep the process from ending."""

    def __init__(self, writer: CheckpointWriter, snapshot: StateSnapshot) -> None:
        super().__init__(name="locograd-save", daemon=True)
        self._writer, self._snapshots, self._caller = writer, [snapshot], copy_context()
        self.ended = threading.Event()  # after a Ctrl-C in `join`, Python takes a thread for ended
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self._caller.run(self._writer.write, self._snapshots.pop())
        except BaseException as error:
            self.error = error
        finally:
            self.ended.set()


class BackgroundWriter:
    """The error of a save is raised once, by the next call of `start`, `check` or `wait`."""

    def __init__(self, path: Any, storage_options: dict[str, Any] | None) -> None:
        self._writer = CheckpointWriter(path, storage_options)
        self._save: _Save | None = None

    def start(self, state: Any) -> None:
        """Waits for the save before it; and for this one too, if there is no memory to hold `state` meanwhile."""
        self.wait()
        snapshot = StateSnapshot(state)
        if snapshot.detach():
            self._save = _Save(self._writer, snapshot)
            self._save.start()
        else:
            self._writer.write(snapshot)

    def check(self) -> None:
        if self._save and self._save.ended.is_set():
            self.wait()

    def wait(self) -> None:
        if save := self._save:
            while save.is_alive() and not save.ended.wait(_TICK):
                pass
            self._save = None
            if save.error:
                try:
                    raise save.error
                finally:
                    save.error = None  # its traceback has this frame

    def close(self) -> None:
        """Waits for the save in flight. Ctrl-C gives that up, and the one before stays current."""
        try:
            self.wait()
        finally:
            self._writer.close()
