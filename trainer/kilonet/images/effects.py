"""The effects that may follow the crop in training: RandAugment, TrivialAugment, colour jitter and random erasing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from kilonet.graph.rng import derive, uniforms
from kilonet.images.decoding import Picture

Colour = tuple[int, ...]

_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "colour": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}
_COMMON = (*_ENHANCERS, "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "posterize", "solarize")
TRIVIAL_OPERATIONS = (*_COMMON, "autocontrast", "equalize", "identity")
RAND_OPERATIONS = (*_COMMON, "autocontrast", "equalize", "invert", "solarize_add")
_TRIVIAL_LEVELS = 30
_ERASED_AREA, _ERASED_RATIO, _ERASE_ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10


def operate(picture: Picture, name: str, amount: float, method: Image.Resampling, fill: Colour) -> Picture:
    """Applies one named operation. A shear or translation moves the coordinates that the output reads from."""
    match name:
        case "shear_x" | "shear_y" | "translate_x" | "translate_y":
            matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
            matrix[{"shear_x": 1, "translate_x": 2, "shear_y": 3, "translate_y": 5}[name]] = amount
            return picture.transform(picture.size, Image.Transform.AFFINE, matrix, method, fillcolor=fill)
        case "rotate":
            return picture.rotate(amount, method, fillcolor=fill)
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
    return slice(0), slice(0)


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

    def __call__(self, pixels: NDArray[np.uint8], key: int) -> NDArray[np.uint8]:
        # The crop has used the random numbers of `key` itself.
        *keys, erase_key = derive(derive(key, 2**32), np.arange(4)).tolist()
        if steps := list(self.steps(keys, pixels.shape[1], pixels.shape[0])):
            picture = Image.fromarray(pixels)
            method = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
            for name, amount, fill in steps:
                picture = operate(picture, name, amount, method, fill)
            pixels = np.asarray(picture)
        if self.erase and (randoms := uniforms(erase_key, 3 + 2 * _ERASE_ATTEMPTS))[0] < self.erase:
            pixels = pixels.copy()
            pixels[erased_box(pixels.shape[0], pixels.shape[1], randoms[1:])] = self.mean
        return pixels

    def steps(self, keys: list[int], width: int, height: int) -> Iterator[tuple[str, float, Colour]]:
        """Yields each sampled operation's name, its argument, and the fill colour for the pixels that it uncovers."""
        if self.rand_magnitude:
            randoms = iter(uniforms(keys[0], 4 * self.rand_operations))
            for apply_random, op_random, noise, sign_random in zip(randoms, randoms, randoms, randoms, strict=True):
                if apply_random < 0.5:
                    magnitude = self.rand_magnitude + self.rand_deviation * NormalDist().inv_cdf(max(noise, 1e-16))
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


def _sign(random: float) -> int:
    return 1 if random < 0.5 else -1
