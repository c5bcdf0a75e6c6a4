"""Crops for training and validation. Both give H,W,3 bytes, and resample only the part that they keep."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kilonet.draws import uniforms
from kilonet.images.decoding import Picture

_ATTEMPTS = 10


@dataclass(frozen=True)
class RandomCrop:
    """The random-resized crop of Szegedy et al. 2015, then a mirror half the time. The key decides everything."""

    size: int
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: bool

    def __call__(self, picture: Picture, key: int) -> NDArray[np.uint8]:
        mirror, *draws = uniforms(key, 3 + 2 * _ATTEMPTS)
        box = self.box(picture.width, picture.height, draws)
        picture = picture.resize((self.size, self.size), Image.Resampling.BILINEAR, box)
        if self.flip and mirror < 0.5:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(picture)

    def box(self, width: int, height: int, draws: list[float]) -> tuple[int, int, int, int]:
        """Left, top, right, bottom."""
        across, down, *attempts = draws
        for area_draw, ratio_draw in zip(attempts[::2], attempts[1::2], strict=True):
            area = width * height * (self.scale[0] + area_draw * (self.scale[1] - self.scale[0]))
            ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** ratio_draw
            crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < crop_width <= width and 0 < crop_height <= height:
                left, top = int(across * (width - crop_width + 1)), int(down * (height - crop_height + 1))
                return left, top, left + crop_width, top + crop_height
        # Nothing fitted: take the largest central box of an allowed shape.
        crop_width = max(1, min(width, round(height * self.ratio[1])))
        crop_height = max(1, min(height, round(width / self.ratio[0])))
        left, top = (width - crop_width) // 2, (height - crop_height) // 2
        return left, top, left + crop_width, top + crop_height


@dataclass(frozen=True)
class CentreCrop:
    """The central square after the shorter side is resized to `resize`, rounded as torchvision rounds."""

    size: int
    resize: int

    def __call__(self, picture: Picture, key: int = 0) -> NDArray[np.uint8]:
        (left, right), (top, bottom) = (self._span(extent, min(picture.size)) for extent in picture.size)
        return np.asarray(picture.resize((self.size, self.size), Image.Resampling.BILINEAR, (left, top, right, bottom)))

    def _span(self, extent: int, shorter: int) -> tuple[float, float]:
        resized = self.resize * extent // shorter
        start = round((resized - self.size) / 2)
        return start * extent / resized, (start + self.size) * extent / resized


Crop = RandomCrop | CentreCrop
