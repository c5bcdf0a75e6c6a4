"""Draws the demo's images: one shape each, at a random place and size and in random colours."""

import io
import math

import numpy as np
from PIL import Image, ImageDraw

Outline = list[tuple[float, float]]

SIDE = 48
_OVERSAMPLING = 3


def _radial(corners: int, inner: float = 1.0) -> Outline:
    """A regular polygon, or a star if every second corner is pulled in to `inner`."""
    radii = [inner if corner % 2 else 1.0 for corner in range(corners)]
    angles = [2 * math.pi * corner / corners for corner in range(corners)]
    return [(radius * math.sin(angle), -radius * math.cos(angle)) for radius, angle in zip(radii, angles, strict=True)]


def _box(half_width: float, half_height: float) -> Outline:
    return [
        (-half_width, -half_height),
        (half_width, -half_height),
        (half_width, half_height),
        (-half_width, half_height),
    ]


_DISC = _radial(40)

# For each class, the outlines to fill and then those to cut out, within the square from -1 to 1.
SHAPES: dict[str, tuple[list[Outline], list[Outline]]] = {
    "bar": ([_box(1, 0.25)], []),
    "crescent": ([_DISC], [[(x + 0.6, y) for x, y in _DISC]]),
    "cross": ([_box(1, 0.25), _box(0.25, 1)], []),
    "diamond": ([_radial(4)], []),
    "disc": ([_DISC], []),
    "frame": ([_box(0.9, 0.9)], [_box(0.55, 0.55)]),
    "ring": ([_DISC], [[(0.6 * x, 0.6 * y) for x, y in _DISC]]),
    "square": ([_box(0.85, 0.85)], []),
    "star": ([_radial(10, 0.42)], []),
    "triangle": ([_radial(3)], []),
}


def draw_jpeg(shape: str, generator: np.random.Generator) -> bytes:
    """Draws one of SHAPES, and returns it as a JPEG file."""
    side = SIDE * _OVERSAMPLING
    radius = generator.uniform(0.2, 0.36) * side
    margin = radius + 0.08 * side
    centre_x, centre_y = generator.uniform(margin, side - margin, 2)
    background, foreground = _contrasting_colours(generator)
    canvas = Image.new("RGB", (side, side), background)
    pen = ImageDraw.Draw(canvas)
    for outlines, colour in zip(SHAPES[shape], (foreground, background), strict=True):
        for outline in outlines:
            pen.polygon([(centre_x + radius * x, centre_y + radius * y) for x, y in outline], fill=colour)
    encoded = io.BytesIO()
    canvas.reduce(_OVERSAMPLING).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def _contrasting_colours(generator: np.random.Generator) -> tuple[tuple[int, ...], tuple[int, ...]]:
    while True:
        first, second = generator.integers(0, 256, (2, 3))
        if abs(first.mean() - second.mean()) > 40:
            return tuple(first.tolist()), tuple(second.tolist())
