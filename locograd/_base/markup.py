"""Builds the HTML that notebooks show. Text is escaped here; colours come from the page, so any theme suits."""

from collections.abc import Iterable, Sequence
from html import escape

_CELL = "padding:2px 10px;border:0;background:none;color:inherit;vertical-align:top"
_RULE = "border-bottom:1px solid rgba(128,128,128,.5)"


class Html(str):
    """A string of markup that needs no escaping. Any other value is escaped on its way into a page."""


def text(value: object) -> Html:
    return value if isinstance(value, Html) else Html(escape(str(value)))


def join_html(*parts: object) -> Html:
    return Html("".join(map(text, parts)))


def element(tag: str, *content: object, **attributes: object) -> Html:
    """Underscores in the attributes' names stand for hyphens."""
    listed = "".join(f' {name.replace("_", "-")}="{escape(str(value))}"' for name, value in attributes.items())
    return Html(f"<{tag}{listed}>{join_html(*content)}</{tag}>")


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), numbers: Sequence[int] = ()) -> Html:
    """The columns listed in `numbers` are aligned right."""

    def table_row(cells: Sequence[object], tag: str, style: str) -> Html:
        sides = ["right" if i in numbers else "left" for i in range(len(cells))]
        made = (element(tag, cell, style=f"{style};text-align:{side}") for cell, side in zip(cells, sides, strict=True))
        return element("tr", *made, style="background:none;border:0")

    head = [table_row(header, "th", f"{_CELL};{_RULE}")] if header else []
    body = (table_row(row, "td", _CELL) for row in rows)
    style = "border-collapse:collapse;border:0;margin:0;color:inherit;width:auto;table-layout:auto"
    return element("table", *head, *body, style=style)


def facts(pairs: Iterable[tuple[str, object]]) -> Html:
    """A table of names and values."""
    return table((faint(name), value) for name, value in pairs)


def faint(*content: object) -> Html:
    return element("span", *content, style="opacity:.7")


def note(*content: object) -> Html:
    return element("div", faint(*content), style="padding:2px 10px")


def card(title: object, *content: object) -> Html:
    """A titled box: the outer frame of what a notebook shows for an object."""
    heading = element("div", title, style="font-weight:bold;padding:2px 10px")
    return element("div", heading, *content, style="font-size:13px;line-height:1.4")


def share_bar(share: float) -> Html:
    style = f"display:inline-block;height:9px;width:{80 * share:.0f}px;background:#4e90d9"
    return element("span", style=style)


def count_text(number: int, noun: str) -> str:
    """A number with its noun, as in "1 locale" and "2,000 chunks"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
