"""What preparing a data set asks of an image file: its description, and a smaller copy."""

import io
from typing import NamedTuple

from PIL import Image

from kilonet.images.decoding import as_rgb, opened


class Description(NamedTuple):
    width: int
    height: int
    kind: str  # such as "JPEG CMYK"


def describe(encoded: bytes, name: str) -> Description:
    """Decodes it all, to find its faults."""
    with opened(encoded, name) as picture:
        kind = f"{picture.format} {picture.mode}"
        return Description(*as_rgb(picture).size, kind)


def shrink(encoded: bytes, name: str, shorter_side: int, quality: int) -> bytes:
    """A JPEG, resized as validation resizes. An image that is no larger already is left as it is."""
    with opened(encoded, name) as picture:
        whole, shorter = as_rgb(picture), min(picture.size)
        if shorter <= shorter_side:
            return encoded
        width, height = (shorter_side * extent // shorter for extent in whole.size)
        smaller, file = whole.resize((width, height), Image.Resampling.BILINEAR), io.BytesIO()
        smaller.save(file, "JPEG", quality=quality, comment="")
        return file.getvalue()
