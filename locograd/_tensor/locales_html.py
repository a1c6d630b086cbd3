"""The notebook table of `lg.locales()`, and the colour that each locale has in all pictures."""

from collections.abc import Sequence
from importlib.util import find_spec

from dask.utils import format_bytes

from locograd._base.markup import Html, card, count_text, element, join_html, note, table
from locograd._runtime.client.session import Session, current_session
from locograd._runtime.common.locales import Locale, this_process

# Mid tones, which stand out from white and from black.
_COLOURS = ("#4e90d9", "#f0932b", "#3fae7c", "#e0607e", "#9b7fd4", "#c4b033", "#3fb8c9", "#b5835a")
EVERYWHERE = "#8c8c8c"


def colour_of(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137.5 % 360:.0f},50%,55%)"


def swatch(colour: str, label: str) -> Html:
    square = element("span", style=f"display:inline-block;width:10px;height:10px;margin-right:5px;background:{colour}")
    return element("span", square, label, style="display:inline-block;margin-right:12px")


def locales_now() -> list[Locale]:
    """The current cluster's locales: none, rather than a wait, if it has no workers."""
    session = current_session()
    if session is None:
        return [this_process()]
    return session.locales() if session.is_open and session.client.nthreads() else []


def locales_html(locales: Sequence[Locale], session: Session | None) -> Html:
    rows = [
        (swatch(colour_of(i), at.name), at.device, at._threads, format_bytes(at._memory), at.address)
        for i, at in enumerate(locales)
    ]
    listed = table(rows, ("locale", "device", "threads", "memory", "address"), numbers=(2, 3))
    return card(count_text(len(locales), "locale"), listed, note(_dashboard(session)))


def _dashboard(session: Session | None) -> object:
    if session is None:
        return "No cluster: work runs in this process."
    if not session.is_open:
        return "This cluster has been closed."
    if session.client.cluster is not None and find_spec("bokeh") is None:
        return "Dask's dashboard needs bokeh; in locograd's folder, run: pip install \".[notebooks]\""
    url = str(session.client.dashboard_link or "")
    if not url.startswith(("http://", "https://", "/")):
        return "This cluster has no dashboard."
    return join_html("Dashboard: ", element("a", url, href=url, target="_blank", rel="noopener"))
