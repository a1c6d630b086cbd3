"""`no_grad` and its relatives, which turn the recording of gradients on and off as in PyTorch."""

from collections.abc import Callable
from types import NoneType
from typing import Any

from locograd._base.modes import ModeScope
from locograd._graph import grad_mode


def no_grad() -> ModeScope:
    """A context manager, or a decorator, within which results require no gradient."""
    return ModeScope((grad_mode, False))


def enable_grad() -> ModeScope:
    """A context manager, or a decorator, that records gradients even inside `no_grad`."""
    return ModeScope((grad_mode, True))


def is_grad_enabled() -> bool:
    """Whether operations are being recorded for gradients."""
    return grad_mode.get()


class _EnteredScope(ModeScope):
    """A scope whose mode is already in force when ``with`` begins."""

    # Does nothing, and in C, so that no Ctrl-C falls between the call and the block.
    __enter__: Any = staticmethod(NoneType)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.close()  # as a decorator, it is for the function's calls alone
        return super().__call__(function)


def set_grad_enabled(mode: bool) -> ModeScope:
    """Turn the recording of gradients on or off: for good, or, used in ``with``, for the block."""
    block = _EnteredScope((grad_mode, bool(mode)))
    ModeScope.__enter__(block)
    return block
