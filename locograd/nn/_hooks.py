"""Forward hooks: functions that watch or change a module's calls."""

from collections.abc import Callable
from typing import Any, Self


class Hook:
    """The handle of a registered hook, like PyTorch's `RemovableHandle`. A ``with`` block removes it at its end."""

    def __init__(self, module: object, kind: str, function: Callable[..., Any]) -> None:
        self._function, self._module, self._kind = function, module, kind
        setattr(module, kind, (*getattr(module, kind), self))

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def remove(self) -> None:
        hooks = getattr(self._module, self._kind)
        setattr(self._module, self._kind, tuple(hook for hook in hooks if hook is not self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
