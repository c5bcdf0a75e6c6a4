"""Formats text for people to read: counts, durations, tables, and users' own text made safe to show."""

from collections.abc import Sequence
from datetime import timedelta


def printable(text: str) -> str:
    """The text with control characters spelled out as escapes, so that a terminal does not act on them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """A count with its noun, such as "1 rank" or "1,024 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Seconds as H:MM:SS, after any whole days."""
    return str(timedelta(seconds=round(min(seconds, 1e13))))


def table(rows: Sequence[Sequence[str]], left_columns: int) -> list[str]:
    """The lines of a table whose first `left_columns` columns are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<" if index < left_columns else ">" for index in range(len(widths))]
    return ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
