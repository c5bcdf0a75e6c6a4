"""Darknet's ways to prepare an image, for training and for validation. Neither smooths it before shrinking it."""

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
    """Bilinear, with the corner pixels kept in the corners. Takes and gives H,W,C."""

    def along_rows(values: NDArray[np.uint8 | np.float64], count: int) -> NDArray[np.float64]:
        places = np.linspace(0, len(values) - 1, count)
        before = places.astype(np.intp)
        share = (places - before)[:, None, None]
        return np.asarray(values[before] * (1 - share) + values[np.minimum(before + 1, len(values) - 1)] * share)

    return along_rows(along_rows(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1)


@dataclass(frozen=True)
class CentreFrame(ValidationCrop):
    """The largest central box of the network's shape, resized as by Darknet. It gives normalised reals."""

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
    """As `darknet classifier train`. The shorter side is scaled to between the two crops. Outside is black.

    By default those are the side at which the image just fills the frame, as it does in validation, and twice that.
    """

    output_shape: ImageShape
    min_crop: int | None
    max_crop: int | None
    angle: float = 0.0  # in degrees, either way
    aspect: float = 1.0
    hue: float = 0.0  # in turns, either way
    saturation: float = 1.0
    exposure: float = 1.0
    flip: bool = True
    decoding: Decoding = "viewer"

    @property
    def shape(self) -> ImageShape:
        return self.output_shape

    def __call__(self, picture: Picture, key: int) -> NDArray[np.uint8]:
        mirror, hue, saturation, exposure, *placing = uniforms(key, 9)
        height, width, channels = self.shape
        matrix, whole = self.sampling(picture.width, picture.height, placing), _with_channels(picture, channels)
        cut = warp_affine(whole, width, height, matrix)
        pixels = np.atleast_3d(np.asarray(cut))[:, :: -1 if self.flip and mirror < 0.5 else 1]
        if (self.hue, self.saturation, self.exposure) == (0, 1, 1):
            return pixels
        factors = _jitter(self.saturation, saturation), _jitter(self.exposure, exposure)
        return recoloured(pixels, self.hue * (2 * hue - 1), *factors)

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[np.uint8]:
        return self(decode(encoded, name, self.decoding), key)

    def sampling(self, image_width: int, image_height: int, draws: list[float]) -> tuple[float, ...]:
        """The affine map from a place in the output to its source, as Pillow takes it."""
        stretch, side, turn, across, down = draws
        height, width, _ = self.shape
        aspect, radians = _jitter(self.aspect, stretch), math.radians(self.angle) * (2 * turn - 1)
        filling = round(min(image_width, image_height) * max(width / image_width, height / image_height))
        least, most = sorted((self.min_crop or filling, self.max_crop or 2 * filling))
        zoom = (least + int(side * (most - least + 1))) / min(image_height, image_width * aspect)
        # Pillow counts from a pixel's corner, and Darknet from its centre.
        left = (across - 0.5) * (image_width * zoom / aspect - width) - width / 2 - 0.5
        top = (down - 0.5) * (image_height * zoom - height) - height / 2 - 0.5
        cos, sin = math.cos(radians) / zoom, math.sin(radians) / zoom
        rows = (cos * aspect, -sin, image_width), (sin * aspect, cos, image_height)
        return tuple(v for a, b, extent in rows for v in (a, b, a * left + b * top + extent / 2 + 0.5))


def _jitter(bound: float, draw: float) -> float:
    """Uniform between 1 and the bound, and inverted half the time."""
    factor = 1 + (bound - 1) * (2 * draw % 1)
    return factor if draw < 0.5 else 1 / factor


def recoloured(pixels: NDArray[np.uint8], turns: float, saturation: float, exposure: float) -> NDArray[np.uint8]:
    """Shifts H and scales S and V. Only the resulting colours are clamped, which Pillow's HSV of bytes could not do."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    value = planes.max(axis=0)
    if len(planes) == 3:
        (red, green, blue), chroma = planes, value - planes.min(axis=0)
        rise = np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
        sixths = np.where(value == red, green - blue, rise) / np.maximum(chroma, 1) + 6 * turns
        # A colour is at its full value within a sixth of a turn of its own hue, and at its least from two sixths on.
        away = sixths - np.array([0, 2, 4], np.float32)[:, None, None]
        distance = abs(away - 6 * np.rint(away / 6))
        planes = value - saturation * chroma * np.clip(distance - 1, 0, 1)
    return np.asarray(np.clip(planes * exposure + 0.5, 0, 255).astype(np.uint8).transpose(1, 2, 0))
