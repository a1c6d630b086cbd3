"""Watches the `backward` of users' ops. It runs at each ordinary step, outside the recording, and at no repeat."""

from collections.abc import Callable
from typing import Any

from locograd._tensor.random_stream import STREAM
from locograd._transforms.jitting.closure import Closure
from locograd._transforms.jitting.observer import Dependencies, Observer


class WatchedRules:
    """Those of one step."""

    def __init__(self) -> None:
        self._watching: tuple[Observer, list[Any]] | None = None  # and the lists that the code only appends to

    def call(self, rule: Callable[[], Any], closure_now: Callable[[], Closure]) -> Any:
        """`closure_now` gives what the model and the loss can see."""
        if self._watching is None:
            closure = closure_now()
            self._watching = Observer(closure), [table.holder for table in closure.tables if table.counter]
        observer, lists = self._watching
        before = STREAM.position, list(map(len, lists))
        result = observer.run(rule)
        if before != (STREAM.position, list(map(len, lists))):
            observer.note_volatile("draws, or adds to a list")
        return result

    def added_to(self, others: Dependencies) -> Dependencies:
        if self._watching is None:
            return others
        own = self._watching[0].dependencies()
        return Dependencies(own.fingerprints | others.fingerprints, own.volatile or others.volatile)
