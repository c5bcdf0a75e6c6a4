"""The geometry of the report's line charts, which templates/chart.html draws as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kilonet.graph.tensor import HostArray

# Okabe and Ito's palette, which people with red-green colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_MAX_POINTS = 400


class Points:
    """A curve's (x, y) points in bounded memory. Past 400 of them, neighbours are merged into their means."""

    def __init__(self) -> None:
        self._bins: list[list[float]] = []  # each is [sum of x, sum of y, count]
        self._bin_size = 1

    def add(self, x: float, y: float) -> None:
        """Appends a point, unless its y is not finite."""
        if not math.isfinite(y):
            return
        if not self._bins or self._bins[-1][2] == self._bin_size:
            if len(self._bins) == _MAX_POINTS:
                self._bins = np.reshape(self._bins, (-1, 2, 3)).sum(axis=1).tolist()
                self._bin_size *= 2
            self._bins.append([0, 0, 0])
        sum_x, sum_y, count = self._bins[-1]
        self._bins[-1] = [sum_x + x, sum_y + y, count + 1]

    def means(self) -> HostArray:
        """The points to plot, with shape (N, 2) and N at most 400."""
        bins: HostArray = np.array(self._bins, float).reshape(-1, 3)
        return bins[:, :2] / bins[:, 2:]


class Curve(NamedTuple):
    name: str
    colour: str
    points: Points
    is_dashed: bool = False


class Frame:
    """A chart's size and the edges of its plot area, in SVG units. y grows downwards."""

    width, height = 380, 230
    left, right = 52, 368
    top, bottom = 10, 196


class Tick(NamedTuple):
    value: float
    position: float  # along its axis, in SVG units


class Line(NamedTuple):
    """A curve as it is drawn."""

    curve: Curve
    vertices: list[tuple[float, float]]  # (x, y) in SVG units
    last_value: float


@dataclass(frozen=True)
class Chart:
    """A line chart that is ready to draw. It has no lines or ticks if no curve has a point yet."""

    title: str
    lines: Sequence[Line] = ()
    x_ticks: Sequence[Tick] = ()
    y_ticks: Sequence[Tick] = ()
    frame = Frame


def colour_of(index: int) -> str:
    """The CSS colour of the report's `index`-th run. Beyond the palette, hues are a golden angle apart."""
    return _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137 % 360} 60% 40%)"


def lay_out_chart(title: str, curves: Sequence[Curve], *, from_zero: bool = False) -> Chart:
    """Chooses axes that cover all the curves, and scales the curves to them. The x axis always starts at zero."""
    plotted = [(curve, points) for curve in curves if len(points := curve.points.means())]
    if not plotted:
        return Chart(title)
    all_x, all_y = np.concatenate([points for _, points in plotted]).T
    x_axis = _Axis(0, all_x.max(), Frame.left, Frame.right)
    y_axis = _Axis(0 if from_zero else all_y.min(), all_y.max(), Frame.bottom, Frame.top)
    lines = [
        Line(curve, [(x_axis.position(x), y_axis.position(y)) for x, y in points], last_value=points[-1, 1])
        for curve, points in plotted
    ]
    return Chart(title, lines, x_axis.ticks(), y_axis.ticks())


class _Axis:
    """Maps a range of values that covers [low, high] to the SVG coordinates from `start` to `end`."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self._tick_values = _round_values(low, high)
        self._start, self._end = start, end

    def position(self, value: float) -> float:
        limits = self._tick_values[0], self._tick_values[-1]
        return round(float(np.interp(value, limits, (self._start, self._end))), 1)

    def ticks(self) -> list[Tick]:
        return [Tick(value, self.position(value)) for value in self._tick_values]


def _round_values(low: float, high: float) -> list[float]:
    """At least two evenly spaced round numbers that cover [low, high]."""
    if high - low <= 1e-5 * abs(high):
        # A flat curve has no range of its own, so it is shown against zero.
        low, high = min(low, 0), max(high, 0)
    span = high - low or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power * 6 >= span)
    first = math.floor(low / spacing + 1e-9)
    last = max(math.ceil(high / spacing - 1e-9), first + 1)
    return [index * spacing for index in range(first, last + 1)]
