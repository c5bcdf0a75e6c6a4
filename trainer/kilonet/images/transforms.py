"""The base classes of crops, and torchvision's crops for training and validation, which give H,W,3 uint8."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kilonet.graph.rng import uniforms
from kilonet.images.decoding import Picture, decode
from kilonet.images.effects import Effects
from kilonet.images.jpeg import REDUCTIONS, as_jpeg
from kilonet.images.orientation import AS_STORED, Box, Orientation
from kilonet.images.preprocessing import Decoding, ImageShape
from kilonet.images.regions import Region, Span

_ATTEMPTS = 10
# Past this aspect ratio only the centre is resized, as the whole could take gigabytes. Some pixels round differently.
_MAX_ELONGATION = 8


class RowWriter:
    """Turns image files into the rows of a micro-batch. Loader processes receive one pickled."""

    @property
    def row_dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    def write_row(self, rows: NDArray[Any], row: int, encoded: bytes, name: str, key: int) -> None:
        """Decodes one file into a row. `name` is for error messages, and `key` seeds every random choice."""
        raise NotImplementedError

    def clear_row(self, rows: NDArray[Any], row: int) -> None:
        """Makes the row a black image."""
        rows[row] = 0


class Crop(RowWriter):
    """Turns an image file into the H,W,C array that a network is fed."""

    dtype: ClassVar[type[np.generic]] = np.uint8

    @property
    def shape(self) -> ImageShape:
        raise NotImplementedError

    @property
    def row_dtype(self) -> np.dtype[Any]:
        return np.dtype((self.dtype, self.shape))

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[Any]:
        raise NotImplementedError

    def write_row(self, rows: NDArray[Any], row: int, encoded: bytes, name: str, key: int) -> None:
        rows[row] = self.of_file(encoded, name, key)


class TrainingCrop(Crop):
    """A random crop, which gives uint8."""


class ValidationCrop(Crop):
    """A deterministic crop, which can also be called on an image that is already decoded."""

    def __call__(self, picture: Picture, key: int = 0) -> NDArray[Any]:
        raise NotImplementedError


class SquareCrop(Crop):
    """A crop that only resizes and turns a region of the picture, which a GPU can do too."""

    size: int

    @property
    def shape(self) -> ImageShape:
        return self.size, self.size, 3

    def region_of_file(self, encoded: bytes, name: str, key: int) -> Region:
        raise NotImplementedError

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[np.uint8]:
        return self.region_of_file(encoded, name, key).resized()


@dataclass(frozen=True)
class RandomCrop(SquareCrop, TrainingCrop):
    """A random resized crop (Szegedy et al. 2015), and each flip that is switched on half the time."""

    size: int
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: bool
    reduced_decoding: bool = True
    bicubic: bool = False
    decoding: Decoding = "viewer"
    vflip: bool = False

    def __call__(self, picture: Picture, key: int) -> NDArray[np.uint8]:
        return self.region(picture, key).resized()

    def region(self, picture: Picture, key: int) -> Region:
        flip_random, *randoms, vflip_random = uniforms(key, 4 + 2 * _ATTEMPTS)
        box = self.box(picture.width, picture.height, randoms)
        return self._region_of_box(picture, box, self._flipped(AS_STORED, flip_random, vflip_random))

    def region_of_file(self, encoded: bytes, name: str, key: int) -> Region:
        """A JPEG is decoded at the smallest scale that leaves the box `size` pixels."""
        jpeg = as_jpeg(encoded)
        if jpeg is None:
            return self.region(decode(encoded, name, self.decoding), key)
        flip_random, *randoms, vflip_random = uniforms(key, 4 + 2 * _ATTEMPTS)
        # Only the crop is turned upright, which costs far less than turning the photograph.
        orientation = jpeg.orientation(name) if self.decoding == "viewer" else AS_STORED
        box = self.box(*orientation.upright_size(jpeg.width, jpeg.height), randoms)
        left, top, right, bottom = orientation.stored_box(box, jpeg.width, jpeg.height)
        surplus = min(right - left, bottom - top) / self.size if self.reduced_decoding else 1
        reduction = next(factor for factor in REDUCTIONS if factor <= max(surplus, 1))
        filter_reach = (2 if self.bicubic else 1) * (math.ceil((bottom - top) / self.size) + reduction)
        picture = jpeg.decode(name, reduction, bottom + filter_reach)
        reduced = left / reduction, top / reduction, right / reduction, bottom / reduction
        return self._region_of_box(picture, reduced, self._flipped(orientation, flip_random, vflip_random))

    def box(self, width: int, height: int, randoms: list[float]) -> Box:
        """Samples the box to cut from an image of that size, from uniform random numbers."""
        x_random, y_random, *attempts = randoms
        for area_random, ratio_random in zip(attempts[::2], attempts[1::2], strict=True):
            area = width * height * (self.scale[0] + area_random * (self.scale[1] - self.scale[0]))
            ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** ratio_random
            crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < crop_width <= width and 0 < crop_height <= height:
                left, top = int(x_random * (width - crop_width + 1)), int(y_random * (height - crop_height + 1))
                return left, top, left + crop_width, top + crop_height
        # Nothing fitted: take the largest central box of an allowed shape.
        crop_width = max(1, min(width, round(height * self.ratio[1])))
        crop_height = max(1, min(height, round(width / self.ratio[0])))
        left, top = (width - crop_width) // 2, (height - crop_height) // 2
        return left, top, left + crop_width, top + crop_height

    def _flipped(self, orientation: Orientation, flip_random: float, vflip_random: float) -> Orientation:
        if self.flip and flip_random < 0.5:
            orientation = orientation.flipped()
        return orientation.flipped_vertically() if self.vflip and vflip_random < 0.5 else orientation

    def _region_of_box(self, picture: Picture, box: tuple[float, float, float, float], turn: Orientation) -> Region:
        left, top, right, bottom = box
        return Region(
            picture, Span(left, right, self.size), Span(top, bottom, self.size), self.size, self.bicubic, turn
        )


@dataclass(frozen=True)
class CentreCrop(SquareCrop, ValidationCrop):
    """Resizes the shorter side to `resize` and cuts the central square, with torchvision's rounding."""

    size: int
    resize: int
    bicubic: bool = False
    decoding: Decoding = "viewer"

    def __call__(self, picture: Picture, key: int = 0) -> NDArray[np.uint8]:
        return self.region(picture).resized()

    def region(self, picture: Picture) -> Region:
        resizes_all = self.resize * max(picture.size) // min(picture.size) <= _MAX_ELONGATION * self.resize

        def span(extent: int) -> Span:
            resized = self.resize * extent // min(picture.size)
            first, scale = round((resized - self.size) / 2), extent / resized
            if resizes_all:
                return Span(0, extent, resized, first)
            return Span(first * scale, min((first + self.size) * scale, extent), self.size)

        return Region(picture, span(picture.width), span(picture.height), self.size, self.bicubic)

    def region_of_file(self, encoded: bytes, name: str, key: int) -> Region:
        """Decodes at full scale, so that accuracies can be compared with other tools'."""
        return self.region(decode(encoded, name, self.decoding))


@dataclass(frozen=True)
class CropWithEffects(TrainingCrop):
    """A training crop followed by RandAugment, colour jitter and the other effects."""

    crop: TrainingCrop
    effects: Effects

    @property
    def shape(self) -> ImageShape:
        return self.crop.shape

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[np.uint8]:
        return self.effects(self.crop.of_file(encoded, name, key), key)


def to_greyscale(picture: Picture) -> Picture:
    return picture.convert("L")


def warp_affine(picture: Picture, width: int, height: int, matrix: tuple[float, ...]) -> Picture:
    """Samples bilinearly through the 2 x 3 `matrix`, which maps output to input coordinates. Outside is black."""
    return picture.transform((width, height), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
