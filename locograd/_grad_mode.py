"""Turning the recording of gradients on and off."""

from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager

from locograd._graph import grad_mode


@contextmanager
def _mode(enabled: bool) -> Iterator[None]:
    token = grad_mode.set(enabled)
    try:
        yield
    finally:
        grad_mode.reset(token)


def no_grad() -> "_GeneratorContextManager[None]":
    """A context, or a decorator, in which results require no gradient."""
    return _mode(False)


def enable_grad() -> "_GeneratorContextManager[None]":
    """A context, or a decorator, that records gradients even inside `no_grad`."""
    return _mode(True)


def is_grad_enabled() -> bool:
    """Whether operations are being recorded for gradients."""
    return grad_mode.get()


class set_grad_enabled:
    """Turn recording on or off: for good, or, used in ``with``, for the block."""

    def __init__(self, mode: bool) -> None:
        self._before = grad_mode.get()
        grad_mode.set(bool(mode))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        grad_mode.set(self._before)
