"""Describes and shrinks image files, for `data check` and `data pack`."""

import io
from typing import NamedTuple

from PIL import Image

from kilonet.images.decoding import decode, opened
from kilonet.images.preprocessing import Decoding


class Description(NamedTuple):
    width: int
    height: int
    kind: str  # such as "JPEG CMYK"


def describe(encoded: bytes, name: str) -> Description:
    """An image's size and kind. It decodes the whole image, so that any fault in it is found."""
    with opened(encoded, name) as picture:
        kind = f"{picture.format} {picture.mode}"
    return Description(*decode(encoded, name).size, kind)


def shrink(encoded: bytes, name: str, shorter_side: int, quality: int, decoding: Decoding = "viewer") -> bytes:
    """Resizes an image as validation does, and encodes it as a JPEG. One that is no larger is returned unchanged."""
    whole = decode(encoded, name, decoding)
    if (shorter := min(whole.size)) <= shorter_side:
        return encoded
    width, height = (shorter_side * extent // shorter for extent in whole.size)
    smaller, file = whole.resize((width, height), Image.Resampling.BILINEAR), io.BytesIO()
    smaller.info = {}  # an orientation in its XMP would be saved with it
    try:
        smaller.save(file, "JPEG", quality=quality)
    except (OSError, ValueError):  # a strip that is longer than JPEG allows
        return encoded
    return file.getvalue()
