"""HTML in which all text is escaped unless these functions made it."""

from collections.abc import Iterable, Sequence
from html import escape

from kilonet.host.formatting import printable


class Html(str):
    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """A child may be a list. An attribute's underscores become hyphens, but for one at its end."""
    spelt = "".join(f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{spelt}>" + ("" if name in ("img", "meta") else f"{joined(children)}</{name}>"))


def joined(children: Iterable[object]) -> Html:
    return Html("".join(c if isinstance(c, Html) else joined(c) if isinstance(c, list) else _text(c) for c in children))


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], left_columns: int = 1) -> Html:
    def line(kind: str, cells: Sequence[object]) -> Html:
        return tag(
            "tr", [tag(kind, cell, **{"class": "right"} if i >= left_columns else {}) for i, cell in enumerate(cells)]
        )

    return tag("div", tag("table", line("th", headings), [line("td", row) for row in rows]), class_="scroll")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def _text(value: object) -> str:
    return escape(printable(str(value)))
