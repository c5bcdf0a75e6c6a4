"""Converts images with more than eight bits a sample to eight. docs/data.md states the rule."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

# Sensors with fewer bits than their file's 16 use its low ones.
_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))


def is_deep_grey(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def has_deep_colour(picture: Image.Image) -> bool:
    """Whether an undecoded image has 16-bit colour. Pillow has no such mode, and keeps only the high bytes."""
    return not is_deep_grey(picture) and any(";16" in _raw_mode(tile) for tile in getattr(picture, "tile", ()))


def scaled(values: NDArray[Any]) -> Image.Image:
    """Scales samples to 8 bits, from the smallest usual range that holds them, or else from their own range."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    is_float = values.dtype.kind == "f"
    if is_float and low >= 0 and high <= 1:
        black, white = 0.0, 1.0
    elif low >= 0 and high <= _WHITE_LEVELS[-1] and not (is_float and (finite % 1).any()):
        black, white = 0.0, next(level for level in _WHITE_LEVELS if high <= level)
    else:
        black, white = low, high
    fractions = (np.nan_to_num(values.astype(np.float64), nan=black).clip(black, white) - black) / (white - black or 1)
    return Image.fromarray((fractions * 255 + 0.5).astype(np.uint8))


def uses_part_of_its_range(high_bytes: Image.Image) -> bool:
    """Whether a 16-bit image's samples all fit in 14 bits, so that its high bytes alone would be too dark."""
    return int(np.asarray(high_bytes.convert("RGB")).max()) <= _WHITE_LEVELS[-2] >> 8


def with_low_bytes(high_bytes: Image.Image, undecoded: ImageFile.ImageFile) -> Image.Image:
    """Recovers the low bytes that Pillow dropped, by decoding the file in the other byte order, and rescales."""
    undecoded.tile = [_in_other_byte_order(tile) for tile in undecoded.tile]
    high, low = (np.asarray(picture)[..., :3].astype(np.uint16) for picture in (high_bytes, undecoded))
    whole = scaled(high << 8 | low)
    if high_bytes.mode == "RGBA":
        whole.putalpha(high_bytes.getchannel("A"))
    whole.info = high_bytes.info
    return whole


def _raw_mode(tile: Any) -> str:
    """A tile's raw mode if it names a byte order, as RGB;16B does. Without that, 16 would mean bits a pixel."""
    first = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    return first if isinstance(first, str) and first.endswith(("B", "L", "N")) else ""


def _in_other_byte_order(tile: Any) -> Any:
    mode = _raw_mode(tile)
    if not mode.startswith("RGB"):
        raise ValueError("it has 16-bit samples that use only part of their range, with alpha; save it without alpha")
    other = mode[:-1] + ("L" if mode.endswith("B") else "B")
    return tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
