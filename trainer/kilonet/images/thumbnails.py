"""Small pictures for the report."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kilonet.images.decoding import Picture, as_rgb, opened

_SIDE = 112


def of_file(encoded: bytes, name: str) -> str:
    """A JPEG in base 64."""
    with opened(encoded, name) as picture:
        picture.draft(None, (_SIDE, _SIDE))
        return _encoded(as_rgb(picture))


def of_pixels(pixels: NDArray[np.uint8]) -> str:
    return _encoded(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _encoded(picture: Picture) -> str:
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=85, comment="")
    return base64.b64encode(file.getvalue()).decode()
