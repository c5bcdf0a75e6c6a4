"""Makes the report's thumbnails, as JPEGs in base64."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kilonet.images.decoding import Picture, as_rgb, opened

_SIDE = 112


def of_file(encoded: bytes, name: str) -> str:
    """The thumbnail of an image file."""
    with opened(encoded, name) as picture:
        picture.draft(None, (_SIDE, _SIDE))
        return _encoded(as_rgb(picture))


def of_pixels(pixels: NDArray[np.uint8]) -> str:
    """The thumbnail of an H,W,C uint8 array."""
    return _encoded(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _encoded(picture: Picture) -> str:
    picture.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85, comment="")
    return base64.b64encode(file.getvalue()).decode()
