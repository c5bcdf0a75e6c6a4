"""A part of a decoded picture, and how it is resized and turned. Pillow or a GPU then does that work."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kilonet.images.decoding import PILLOW_VERSION, Picture
from kilonet.images.orientation import AS_STORED, Orientation


class Span(NamedTuple):
    """One axis of a resize: `start` to `end` becomes `resized` pixels, and those before `first` are dropped."""

    start: float
    end: float
    resized: int
    first: int = 0

    @property
    def scale(self) -> float:
        return (self.end - self.start) / self.resized


class Region(NamedTuple):
    """The square of `size` pixels that a crop takes from a picture. It is resized, and then turned."""

    picture: Picture
    columns: Span
    rows: Span
    size: int
    bicubic: bool = False
    orientation: Orientation = AS_STORED

    @staticmethod
    def whole(pixels: NDArray[np.uint8]) -> "Region":
        """The region that gives those square H,W,3 pixels as they are."""
        side = Span(0, len(pixels), len(pixels))
        return Region(Image.fromarray(pixels), side, side, len(pixels))

    def resized(self) -> NDArray[np.uint8]:
        """Does the work with Pillow, and returns H,W,3 pixels."""
        x, y = self.columns, self.rows
        method = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
        picture = self.picture.resize((x.resized, y.resized), method, (x.start, y.start, x.end, y.end))
        if picture.size != (self.size, self.size):
            picture = picture.crop((x.first, y.first, x.first + self.size, y.first + self.size))
        return np.asarray(self.orientation.upright(picture))

    @property
    def is_vertical_first(self) -> bool:
        """Whether Pillow would resize the height before the width. It rounds in between, so the order matters."""
        width, height = self.picture.size
        lost_rows, lost_columns = height - self.rows.resized, width - self.columns.resized
        if PILLOW_VERSION >= (13, 0):
            return lost_rows > max(2 * lost_columns, 0)
        return PILLOW_VERSION >= (12, 2) and lost_rows > 0 and height > 100 * width

    def window(self) -> tuple[range, range]:
        """The picture's columns and rows that the filter may read."""
        return self._reach(self.columns, self.picture.width), self._reach(self.rows, self.picture.height)

    def copy_window(self, columns: range, rows: range, target: NDArray[np.uint32]) -> None:
        """Writes those pixels to the start of a flat array, as Pillow stores them: R, G, B and an unused byte."""
        mapped = Image.frombuffer("RGBX", (len(columns), len(rows)), target)
        right, bottom = self.picture.width - columns.start, self.picture.height - rows.start
        # Image.paste would write to a copy of the mapped image, and Image.tobytes makes several.
        mapped.im.paste(self.picture.im, (-columns.start, -rows.start, right, bottom))

    def _reach(self, span: Span, length: int) -> range:
        # Pillow takes the box in float32, which can be whole pixels off, far along a strip.
        span = Span(float(np.float32(span.start)), float(np.float32(span.end)), span.resized, span.first)
        support = (2 if self.bicubic else 1) * max(span.scale, 1)
        start = span.start + span.first * span.scale
        low, high = math.floor(start - support), math.ceil(start + self.size * span.scale + support)
        return range(max(low, 0), min(high, length))
