"""Darknet's crops for training and validation. Neither antialiases an image before shrinking it.

Loader processes import this module, so it must not import pydantic or the engine.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kilonet.errors import InputError
from kilonet.graph.rng import uniforms
from kilonet.images.decoding import Picture, decode
from kilonet.images.preprocessing import Decoding, ImageShape, Preprocessing
from kilonet.images.transforms import TrainingCrop, ValidationCrop, to_greyscale, warp_affine


def _with_channels(picture: Picture, channels: int) -> Picture:
    if channels == 2:
        raise InputError("channels: images have 1 or 3, not 2; such a network takes arrays, from Python")
    return to_greyscale(picture) if channels == 1 else picture


def resized(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.float64]:
    """Resizes an H,W,C image bilinearly, as PyTorch does with align_corners=True."""

    def along_rows(values: NDArray[np.uint8 | np.float64], count: int) -> NDArray[np.float64]:
        positions = np.linspace(0, len(values) - 1, count)
        before = positions.astype(np.intp)
        weight = (positions - before)[:, None, None]
        return np.asarray(values[before] * (1 - weight) + values[np.minimum(before + 1, len(values) - 1)] * weight)

    return along_rows(along_rows(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1)


@dataclass(frozen=True)
class CentreFrame(ValidationCrop):
    """Darknet's validation crop: the largest central box of the network's shape, resized and normalised."""

    preprocessing: Preprocessing
    dtype: ClassVar = np.float32

    @property
    def shape(self) -> ImageShape:
        return self.preprocessing.shape

    def __call__(self, picture: Picture, key: int = 0) -> NDArray[np.float32]:
        height, width, channels = self.shape
        ratio = 1 if self.preprocessing.stretch else width / height
        columns = min(max(round(picture.height * ratio), 1), picture.width)
        rows = min(max(round(picture.width / ratio), 1), picture.height)
        left, top = (picture.width - columns) // 2, (picture.height - rows) // 2
        box = np.atleast_3d(np.asarray(_with_channels(picture, channels)))[top : top + rows, left : left + columns]
        scale, shift = np.array(self.preprocessing.scale_and_shift())[:, :channels]
        return np.ascontiguousarray(resized(box, height, width) * scale + shift, np.float32)

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[np.float32]:
        return self(decode(encoded, name, self.preprocessing.decoding))


@dataclass(frozen=True)
class Distortion(TrainingCrop):
    """Darknet's training crop, as in `darknet classifier train`: a random zoom, rotation, shift and colour change.

    The shorter side is scaled to between `min_crop` and `max_crop`. By default those are the side at which the image
    just fills the output, as it does in validation, and twice that. Pixels outside the image are black.
    """

    output_shape: ImageShape
    min_crop: int | None
    max_crop: int | None
    angle: float = 0.0  # the largest rotation in each direction, in degrees
    aspect: float = 1.0
    hue: float = 0.0  # the largest shift in each direction, as a fraction of the colour wheel
    saturation: float = 1.0
    exposure: float = 1.0
    flip: bool = True
    decoding: Decoding = "viewer"
    vflip: bool = False

    @property
    def shape(self) -> ImageShape:
        return self.output_shape

    def __call__(self, picture: Picture, key: int) -> NDArray[np.uint8]:
        mirror, hue, saturation, exposure, *geometry, vflip_random = uniforms(key, 10)
        height, width, channels = self.shape
        matrix, whole = self.affine_matrix(picture.width, picture.height, geometry), _with_channels(picture, channels)
        warped = warp_affine(whole, width, height, matrix)
        pixels = np.atleast_3d(np.asarray(warped))
        if self.flip and mirror < 0.5:
            pixels = pixels[:, ::-1]
        if self.vflip and vflip_random < 0.5:
            pixels = pixels[::-1]
        if (self.hue, self.saturation, self.exposure) == (0, 1, 1):
            return pixels
        factors = _jitter(self.saturation, saturation), _jitter(self.exposure, exposure)
        return recoloured(pixels, self.hue * (2 * hue - 1), *factors)

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[np.uint8]:
        return self(decode(encoded, name, self.decoding), key)

    def affine_matrix(self, image_width: int, image_height: int, randoms: list[float]) -> tuple[float, ...]:
        """The 2 x 3 matrix from output to input coordinates, for five uniform random numbers."""
        stretch, side, rotation, x_offset, y_offset = randoms
        height, width, _ = self.shape
        aspect, radians = _jitter(self.aspect, stretch), math.radians(self.angle) * (2 * rotation - 1)
        filling = round(min(image_width, image_height) * max(width / image_width, height / image_height))
        min_side, max_side = sorted((self.min_crop or filling, self.max_crop or 2 * filling))
        zoom = (min_side + int(side * (max_side - min_side + 1))) / min(image_height, image_width * aspect)
        # Pillow counts from a pixel's corner, and Darknet from its centre.
        left = (x_offset - 0.5) * (image_width * zoom / aspect - width) - width / 2 - 0.5
        top = (y_offset - 0.5) * (image_height * zoom - height) - height / 2 - 0.5
        cos, sin = math.cos(radians) / zoom, math.sin(radians) / zoom
        matrix: list[float] = []
        for per_x, per_y, extent in (cos * aspect, -sin, image_width), (sin * aspect, cos, image_height):
            matrix += per_x, per_y, per_x * left + per_y * top + extent / 2 + 0.5
        return tuple(matrix)


def _jitter(bound: float, random: float) -> float:
    """A random factor: uniform between 1 and `bound`, and inverted half the time."""
    factor = 1 + (bound - 1) * (2 * random % 1)
    return factor if random < 0.5 else 1 / factor


def recoloured(pixels: NDArray[np.uint8], hue_shift: float, saturation: float, exposure: float) -> NDArray[np.uint8]:
    """Shifts the hue, by a fraction of the colour wheel, and scales the saturation and value of H,W,C pixels.

    Only the resulting colours are clamped, which Pillow's 8-bit HSV could not do.
    """
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    value = planes.max(axis=0)
    if len(planes) == 3:
        (red, green, blue), chroma = planes, value - planes.min(axis=0)
        rise = np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
        sixths = np.where(value == red, green - blue, rise) / np.maximum(chroma, 1) + 6 * hue_shift
        # A channel is at its maximum within a sixth of the wheel from its hue, and at its minimum past two sixths.
        away = sixths - np.array([0, 2, 4], np.float32)[:, None, None]
        distance = abs(away - 6 * np.rint(away / 6))
        planes = value - saturation * chroma * np.clip(distance - 1, 0, 1)
    return np.asarray(np.clip(planes * exposure + 0.5, 0, 255).astype(np.uint8).transpose(1, 2, 0))
