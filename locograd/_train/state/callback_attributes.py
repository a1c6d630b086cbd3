"""Checkpoints the callbacks that define no `state_dict`, by saving those of their attributes that the run changed."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from locograd._base.errors import CheckpointError
from locograd._train.state.attributes import (
    UNSAVED,
    ContentsSnapshot,
    count_opaque_items,
    digest,
    restore,
    to_state,
    walk,
)
from locograd.callbacks import Callback, EarlyStopping


class CallbackAttributes:
    """Tracks which attributes of callbacks have changed since `on_train_begin`. The script sets the others again.

    Callbacks are keyed by class, so they can be added or dropped. `saved_ids` are of objects that the run itself saves.
    """

    def __init__(self) -> None:
        self._first: dict[str, dict[str, Any]] = {}
        self._restored: set[tuple[str, str]] = set()  # changed by an earlier process
        self._loaded: Mapping[str, dict[str, Any]] = {}  # until the run goes on

    def begin(self, callbacks: Sequence[Callback], saved_ids: Callable[[], Collection[int]]) -> None:
        """Call it after `on_train_begin`, which may have emptied what was loaded."""
        for key, callback in _by_key(callbacks).items():
            if key not in self._first:
                self._first[key] = digest(_attributes_of(callback), saved_ids())
            self._restored.update((key, name) for name in self._loaded.get(key, ()))
        self.load(callbacks, self._loaded)
        self._loaded = {}

    def changed(self, callbacks: Sequence[Callback], saved_ids: Collection[int]) -> dict[str, dict[str, Any]]:
        state = dict(self._loaded)
        for key, callback in _by_key(callbacks).items():
            if key in self._first and key not in state:
                now, first = digest(_attributes_of(callback), saved_ids), self._first[key]
                names = [
                    name
                    for name, value in now.items()
                    if (key, name) in self._restored or value not in (UNSAVED, first.get(name, UNSAVED))
                ]
                state[key] = {name: to_state(getattr(callback, name), {*saved_ids, id(callback)}) for name in names}
        return {key: attributes for key, attributes in state.items() if attributes}

    def snapshot(self, callbacks: Sequence[Callback], saved_ids: Collection[int]) -> ContentsSnapshot:
        return ContentsSnapshot(walk(map(vars, _by_key(callbacks).values()), set(saved_ids)))

    def check_savable(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for key, attributes in state.items():
            for name, value in attributes.items():
                if count_opaque_items(value) > count_opaque_items(self._first.get(key, {}).get(name)):
                    raise CheckpointError(
                        f"the callback {key.partition(' ')[0]} collects objects in {name}, which a checkpoint cannot "
                        "hold. Keep numbers, strings, arrays or tensors there, or write state_dict and load_state_dict"
                    )

    def load(self, callbacks: Sequence[Callback], state: Mapping[str, dict[str, Any]]) -> None:
        own = _by_key(callbacks)
        self._loaded = {key: attributes for key, attributes in state.items() if key in own}
        for key, attributes in self._loaded.items():
            restore(vars(own[key]), attributes)


def _attributes_of(callback: Callback) -> dict[str, Any]:
    inherited = vars(EarlyStopping()) if isinstance(callback, EarlyStopping) else {}
    return {name: value for name, value in vars(callback).items() if name not in inherited}


def _by_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    found, counts = {}, Counter[str]()
    for callback in callbacks:
        # A subclass of EarlyStopping inherits a `state_dict` that knows nothing of what it adds.
        if type(callback).state_dict in (Callback.state_dict, EarlyStopping.state_dict):
            name = type(callback).__name__
            counts[name] += 1
            found[f"{name} {counts[name]}"] = callback
    return found
