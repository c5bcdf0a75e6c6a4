"""The effects that may follow a training crop: rotation, RandAugment, TrivialAugment, jitter, lighting and erasing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from kilonet.graph.rng import derive, splitmix, uniforms
from kilonet.images.decoding import Picture

Colour = tuple[int, ...]
# An operation's name, its argument, and the fill colour for the pixels that it uncovers.
Step = tuple[str, float, Colour]

_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "colour": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}
_MATRIX_ENTRIES = {"shear_x": 1, "translate_x": 2, "shear_y": 3, "translate_y": 5}
_COMMON = (*_ENHANCERS, "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "posterize", "solarize")
TRIVIAL_OPERATIONS = (*_COMMON, "autocontrast", "equalize", "identity")
RAND_OPERATIONS = (*_COMMON, "autocontrast", "equalize", "invert", "solarize_add")
_TRIVIAL_LEVELS = 30
_ERASED_AREA, _ERASED_RATIO, _ERASE_ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10
NOISE_LEVELS = 4096
# The principal components of ImageNet's colours, one in each row, and their standard deviations, for pixels in [0, 1].
_COMPONENTS = ((-0.5675, -0.5808, -0.5836), (0.7192, -0.0045, -0.6948), (0.4009, -0.8140, 0.4203))
_COMPONENT_STDS = (0.2175, 0.0188, 0.0045)


def affine_matrix(name: str, amount: float, width: int, height: int) -> list[float] | None:
    """The 2 x 3 matrix that maps a geometric operation's output coordinates to its input's. None for any other."""
    if name == "rotate":  # about the centre, and rounded as Image.rotate rounds it
        angle, x, y = -math.radians(amount % 360), width / 2, height / 2
        cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
        return [cos, sin, x - (cos * x + sin * y), -sin, cos, y - (cos * y - sin * x)]
    if name not in _MATRIX_ENTRIES:
        return None
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    matrix[_MATRIX_ENTRIES[name]] = amount
    return matrix


def operate(picture: Picture, name: str, amount: float, method: Image.Resampling, fill: Colour) -> Picture:
    """Applies one named operation. A shear or translation moves the coordinates that the output reads from."""
    if matrix := affine_matrix(name, amount, *picture.size):
        return picture.transform(picture.size, Image.Transform.AFFINE, matrix, method, fillcolor=fill)
    match name:
        case "posterize":
            dropped_bits = 8 - int(amount)
            return picture.point([(value >> dropped_bits) << dropped_bits for value in range(256)] * 3)
        case "solarize":
            return picture.point([value if value < amount else 255 - value for value in range(256)] * 3)
        case "solarize_add":
            return picture.point([value + int(amount) if value < 128 else value for value in range(256)] * 3)
        case "hue":
            shifted = [(value + int(255 * amount)) % 256 for value in range(256)]
            return picture.convert("HSV").point([*shifted, *range(256), *range(256)]).convert("RGB")
        case "autocontrast":
            return ImageOps.autocontrast(picture)
        case "equalize":
            return ImageOps.equalize(picture)
        case "invert":
            return ImageOps.invert(picture)
        case "identity":
            return picture
    return _ENHANCERS[name](picture).enhance(amount)


def rand_amount(name: str, magnitude: float, sign: int, size: tuple[int, int]) -> float:
    """A RandAugment operation's argument for a magnitude from 0 to 10, on timm's increasing scales."""
    level = magnitude / 10
    amounts = {
        **dict.fromkeys(_ENHANCERS, max(1 + sign * 0.9 * level, 0.1)),
        **dict.fromkeys(("shear_x", "shear_y"), sign * 0.3 * level),
        "translate_x": sign * 0.45 * level * size[0],
        "translate_y": sign * 0.45 * level * size[1],
        "rotate": sign * 30 * level,
        "posterize": 4 - int(4 * level),
        "solarize": 256 - int(256 * level),
        "solarize_add": int(110 * level),
    }
    return amounts.get(name, 0)


def trivial_amount(name: str, step: int, sign: int) -> float:
    """A TrivialAugment operation's argument for a step from 0 to 30, on torchvision's wide scales."""
    level = step / _TRIVIAL_LEVELS
    amounts = {
        **dict.fromkeys(_ENHANCERS, 1 + sign * 0.99 * level),
        **dict.fromkeys(("shear_x", "shear_y"), sign * 0.99 * level),
        **dict.fromkeys(("translate_x", "translate_y"), -sign * int(32 * level)),
        "rotate": sign * 135 * level,
        "posterize": 8 - round(6 * level),
        "solarize": 255 * (_TRIVIAL_LEVELS - step) / _TRIVIAL_LEVELS,
    }
    return amounts.get(name, 0)


def erased_box(height: int, width: int, randoms: list[float]) -> tuple[slice, slice]:
    """The rows and columns to erase, as in torchvision's RandomErasing (Zhong et al. 2017).

    They are empty if no attempt fits.
    """
    y_random, x_random, *attempts = randoms
    for area_random, ratio_random in zip(attempts[::2], attempts[1::2], strict=True):
        area = height * width * (_ERASED_AREA[0] + area_random * (_ERASED_AREA[1] - _ERASED_AREA[0]))
        ratio = _ERASED_RATIO[0] * (_ERASED_RATIO[1] / _ERASED_RATIO[0]) ** ratio_random
        rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if rows < height and columns < width:
            top, left = int(y_random * (height - rows + 1)), int(x_random * (width - columns + 1))
            return slice(top, top + rows), slice(left, left + columns)
    return slice(0, 0), slice(0, 0)


def lighting_shifts(alphas: list[float]) -> Colour:
    """What those multiples of the principal components add to each channel (Krizhevsky et al. 2012)."""
    shifts = np.rint(255 * (np.multiply(alphas, _COMPONENT_STDS)[:, None] * _COMPONENTS).sum(axis=0))
    return tuple(shifts.clip(-255, 255).astype(int).tolist())


@dataclass(frozen=True)
class Noise:
    """Pixels that are standard normal once they are normalised, but for rounding and clipping to uint8."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def sample(self, key: int, height: int, width: int) -> NDArray[np.uint8]:
        # A pixel's hash has 16 bits for each channel.
        bits = derive(key, np.arange(height * width)).view(np.uint16).reshape(height, width, 4)[..., :3]
        return noise_quantiles(self)[bits % NOISE_LEVELS, np.arange(3)]


@cache
def noise_quantiles(noise: Noise) -> NDArray[np.uint8]:
    """Equally likely values, as NOISE_LEVELS rows with a column for each channel."""
    normal = np.array([_normal((level + 0.5) / NOISE_LEVELS) for level in range(NOISE_LEVELS)])
    values: NDArray[np.uint8] = np.rint(255 * (normal[:, None] * noise.std + noise.mean)).clip(0, 255).astype(np.uint8)
    return values


class Erased(NamedTuple):
    """The box that erasing fills: with noise if it has a key for that, and otherwise with one colour."""

    rows: slice
    columns: slice
    fill: Colour
    noise_key: int | None = None


class Draws(NamedTuple):
    """The random choices for one image, in the order in which they act."""

    steps: tuple[Step, ...] = ()
    shifts: Colour | None = None  # of lighting
    erased: Erased | None = None


@dataclass(frozen=True)
class Effects:
    """Applies the enabled effects to one cropped H,W,3 uint8 image. The rng key decides every random choice."""

    mean: Colour  # the fill colour, which normalisation maps to zero
    bicubic: bool = False
    rand_magnitude: float = 0.0
    rand_operations: int = 2
    rand_deviation: float = 0.5
    trivial: bool = False
    jitter: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)  # brightness, contrast, saturation, hue
    erase: float = 0.0
    noise: Noise | None = None  # what erasing fills its box with, in place of `mean`
    rand_probability: float = 0.5
    lighting: float = 0.0
    rotate: float = 0.0  # the largest angle in each direction, in degrees

    @property
    def max_count(self) -> int:
        """The most effects that one image can get."""
        optional = self.rotate, self.trivial, *self.jitter, self.lighting, self.erase
        return (self.rand_operations if self.rand_magnitude else 0) + sum(map(bool, optional))

    def __call__(self, pixels: NDArray[np.uint8], key: int) -> NDArray[np.uint8]:
        return self.apply(pixels, self.draw(key, pixels.shape[1], pixels.shape[0]))

    def draw(self, key: int, width: int, height: int) -> Draws:
        # The crop has used the random numbers of `key` itself.
        own_key = splitmix(key, 2**32)
        *keys, erase_key, noise_key, lighting_key, rotate_key = (splitmix(own_key, counter) for counter in range(7))
        steps = tuple(self.steps(keys, width, height))
        if self.rotate:  # the corners are black, as in torchvision's RandomRotation
            steps = ("rotate", self.rotate * (2 * uniforms(rotate_key, 1)[0] - 1), (0, 0, 0)), *steps
        shifts = erased = None
        if self.lighting:
            shifts = lighting_shifts([self.lighting * _normal(random) for random in uniforms(lighting_key, 3)])
        if self.erase and (randoms := uniforms(erase_key, 3 + 2 * _ERASE_ATTEMPTS))[0] < self.erase:
            erased = Erased(*erased_box(height, width, randoms[1:]), self.mean, noise_key if self.noise else None)
        return Draws(steps, shifts, erased)

    def apply(self, pixels: NDArray[np.uint8], draws: Draws) -> NDArray[np.uint8]:
        """Carries out the choices with Pillow."""
        if draws.steps or draws.shifts:
            picture = Image.fromarray(pixels)
            method = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
            for name, amount, fill in draws.steps:
                picture = operate(picture, name, amount, method, fill)
            if draws.shifts:
                picture = picture.point(np.add.outer(draws.shifts, np.arange(256)).clip(0, 255).ravel().tolist())
            pixels = np.asarray(picture)
        if erased := draws.erased:
            pixels = pixels.copy()
            box = pixels[erased.rows, erased.columns]
            if self.noise and erased.noise_key is not None:
                box[:] = self.noise.sample(erased.noise_key, *box.shape[:2])
            else:
                box[:] = erased.fill
        return pixels

    def steps(self, keys: list[int], width: int, height: int) -> Iterator[Step]:
        """Samples the operations of RandAugment, TrivialAugment and colour jitter."""
        if self.rand_magnitude:
            randoms = iter(uniforms(keys[0], 4 * self.rand_operations))
            for apply_random, op_random, noise, sign_random in zip(randoms, randoms, randoms, randoms, strict=True):
                if apply_random < self.rand_probability:
                    magnitude = self.rand_magnitude + self.rand_deviation * _normal(noise)
                    name = RAND_OPERATIONS[int(op_random * len(RAND_OPERATIONS))]
                    yield (
                        name,
                        rand_amount(name, min(max(magnitude, 0), 10), _sign(sign_random), (width, height)),
                        self.mean,
                    )
        if self.trivial:
            op_random, level, sign_random = uniforms(keys[1], 3)
            name = TRIVIAL_OPERATIONS[int(op_random * len(TRIVIAL_OPERATIONS))]
            yield name, trivial_amount(name, int(level * (_TRIVIAL_LEVELS + 1)), _sign(sign_random)), (0, 0, 0)
        if any(self.jitter):
            randoms = iter(uniforms(keys[2], 8))
            names = "brightness", "contrast", "colour", "hue"
            for _, random, name, strength in sorted(zip(randoms, randoms, names, self.jitter, strict=True)):
                low, high = (-strength, strength) if name == "hue" else (max(1 - strength, 0), 1 + strength)
                if strength:
                    yield name, low + random * (high - low), self.mean


def _normal(random: float) -> float:
    return NormalDist().inv_cdf(max(random, 1e-16))


def _sign(random: float) -> int:
    return 1 if random < 0.5 else -1
