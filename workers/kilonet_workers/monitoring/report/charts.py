"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilonet.graph.tensor import HostArray
from kilonet_workers.monitoring.report.markup import Html, tag

# Okabe and Ito's, which people who confuse red and green can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_WIDTH, _HEIGHT = 380, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 368, 10, 196
_MOST_POINTS = 400


class Points:
    """Any number of them, kept as the means of neighbours."""

    def __init__(self) -> None:
        self._groups: list[list[float]] = []  # the sums of x and y, and how many
        self._group_size = 1

    def add(self, x: float, y: float) -> None:
        if not math.isfinite(y):
            return
        if not self._groups or self._groups[-1][2] == self._group_size:
            if len(self._groups) == _MOST_POINTS:
                self._groups, self._group_size = (
                    np.reshape(self._groups, (-1, 2, 3)).sum(axis=1).tolist(),
                    2 * self._group_size,
                )
            self._groups.append([0, 0, 0])
        last = self._groups[-1]
        last[:] = last[0] + x, last[1] + y, last[2] + 1

    def means(self) -> HostArray:
        groups: HostArray = np.array(self._groups, float).reshape(-1, 3)
        return groups[:, :2] / groups[:, 2:]


class Curve(NamedTuple):
    name: str
    colour: str
    points: Points
    is_dashed: bool = False


def colour_of(index: int) -> str:
    return _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137 % 360} 60% 40%)"


def chart(title: str, x_name: str, curves: Sequence[Curve], *, from_zero: bool = False) -> Html:
    lines = [(curve, points) for curve in curves if len(points := curve.points.means())]
    if not lines:
        return tag("figure", tag("figcaption", title), tag("p", "Nothing has been logged yet.", class_="note"))
    everything = np.concatenate([points for _, points in lines])
    xs = _ticks(0, everything[:, 0].max())
    ys = _ticks(0 if from_zero else everything[:, 1].min(), everything[:, 1].max())

    def place(x: float, y: float) -> tuple[float, float]:
        return round(np.interp(x, (xs[0], xs[-1]), (_LEFT, _RIGHT)), 1), round(
            np.interp(y, (ys[0], ys[-1]), (_BOTTOM, _TOP)), 1
        )

    parts = [tag("text", x_name, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 3, text_anchor="middle")]
    for value in ys:
        y = place(0, value)[1]
        parts += (
            tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y),
            tag("text", f"{value:,.6g}", x=_LEFT - 5, y=y + 4, text_anchor="end"),
        )
    parts += (tag("text", f"{value:,.8g}", x=place(value, 0)[0], y=_BOTTOM + 15, text_anchor="middle") for value in xs)
    for curve, points in lines:
        placed, hint = [place(x, y) for x, y in points], tag("title", f"{curve.name}: {points[-1, 1]:,.4g} at the end")
        style = {"stroke": curve.colour} | ({"stroke_dasharray": "5 3"} if curve.is_dashed else {})
        parts.append(tag("polyline", hint, points=" ".join(f"{x},{y}" for x, y in placed), **style))
        parts.append(tag("circle", hint, cx=placed[-1][0], cy=placed[-1][1], r=2.5, fill=curve.colour))
    drawing = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), drawing)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that take in both."""
    span = high - low if high - low > 1e-5 * abs(high) else abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * 6 >= span)
    first = math.floor(low / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
