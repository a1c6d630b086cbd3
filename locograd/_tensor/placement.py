"""Lists the locales (the workers, as users see them), and chooses those on which tensors are placed."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TypeAlias

from locograd._base.errors import ArgumentError
from locograd._base.modes import ModeScope
from locograd._graph import Node
from locograd._runtime.client.session import current_locales, current_session
from locograd._runtime.common.locales import Locale as Locale
from locograd._tensor.locales_html import locales_html
from locograd._tensor.tensor_html import chunk_placement

LocaleChoice: TypeAlias = Locale | Sequence[Locale] | None

_default: ContextVar[tuple[str, ...] | None] = ContextVar("default_locales", default=None)


class Locales(list[Locale]):
    """A list of locales that a notebook shows as a table."""

    def __init__(self, found: Sequence[Locale] = ()) -> None:
        super().__init__(found)
        self._session = current_session()

    def __reduce__(self) -> tuple[type[list[Locale]], tuple[list[Locale]]]:
        return list, (list(self),)

    def _repr_html_(self) -> str:
        return locales_html(self, self._session)


def locales() -> list[Locale]:
    """The current cluster's locales, in a stable order. Without a cluster, this process is the one locale."""
    return Locales(current_locales())


def on(locale: LocaleChoice) -> ModeScope:
    """A context manager that places new tensors on `locale`, or spreads their chunks over a list of locales."""
    return ModeScope((_default, locale_names(locale)))


def locale_names(choice: LocaleChoice) -> tuple[str, ...] | None:
    if choice is None:
        return None
    chosen = list(choice) if isinstance(choice, list | tuple) else [choice]
    names = tuple(locale.name for locale in chosen if isinstance(locale, Locale))
    if not names or len(names) < len(chosen):
        raise ArgumentError(f"{choice!r} is not a locale or a list of locales; take them from lg.locales()")
    return names


def names_for_new_tensor(choice: LocaleChoice) -> tuple[str, ...] | None:
    return locale_names(choice) or _default.get()


def node_locales(node: Node) -> list[Locale]:
    live = current_locales()
    homes = chunk_placement(node, live)
    return [live[index] for index in homes[0]] if homes else list(live)
