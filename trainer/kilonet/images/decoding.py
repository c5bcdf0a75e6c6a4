"""Decodes image files into 8-bit RGB Pillow images."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import PIL
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from kilonet.errors import InputError
from kilonet.host.text import read_limited
from kilonet.images import bit_depth
from kilonet.images.orientation import AS_STORED, orientation_of
from kilonet.images.preprocessing import Decoding

Picture = Image.Image
ImageSource = str | os.PathLike[str] | Picture

# Pillow's releases round differently, and the GPU's kernels follow the one that is installed.
PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))

HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"),
    *HEIC_SUFFIXES,
)
HEIC_HINT = "reading HEIC needs pillow-heif; pip install '.[heic]'"
# 600 MB once decoded, and under the size at which Pillow itself refuses.
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
# Naming the formats keeps a file with a false suffix away from decoders that run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# Python has one list of warning filters, and two threads that change it at once can leave every warning off.
_FILTERING = threading.RLock()
# Editors leave megabytes of history in one chunk, and Pillow's own limit is 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class BadImageError(InputError):
    """An image cannot be decoded. The fault is in the file, so every process that reads it gets this error."""


def decode(encoded: bytes, name: str, decoding: Decoding = "viewer") -> Picture:
    """Decodes a file's bytes into RGB. Raises BadImageError, with `name` in its message."""
    with opened(encoded, name) as picture:
        if decoding != "unscaled" and bit_depth.has_deep_colour(picture) and bit_depth.uses_part_of_its_range(picture):
            with opened(encoded, name) as again:
                return as_rgb(bit_depth.with_low_bytes(picture, again), decoding)
        return as_rgb(picture, decoding)


def open_image(source: ImageSource, decoding: Decoding = "viewer") -> Picture:
    """Reads a path, or converts a Pillow image, into RGB."""
    if isinstance(source, str | os.PathLike):
        return decode(read_limited(Path(source), MAX_FILE_BYTES, "an image"), os.fspath(source), decoding)
    if not isinstance(source, Picture):
        raise InputError(
            f"an image should be a path or a Pillow image, not {type(source).__name__}; forward takes arrays"
        )
    if 0 in source.size:
        raise InputError(f"an image of {source.width} x {source.height} pixels is empty")
    try:
        return as_rgb(source, decoding)
    except (OSError, ValueError) as error:  # Pillow decodes its file only now
        raise InputError(f"{getattr(source, 'filename', '') or 'an image'}: cannot be decoded: {error}") from None


@contextmanager
def opened(encoded: bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """Opens an image with only its header read. A decoding error within the block becomes a BadImageError."""
    try:
        # Pillow warns of broken EXIF and the like, without the file's name, and none of it touches the pixels.
        with _FILTERING, warnings.catch_warnings(action="ignore"):
            picture = Image.open(io.BytesIO(encoded), formats=_formats_for(encoded))
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise BadImageError(f"{name}: has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise BadImageError(f"{name}: {_why_unknown(encoded)}") from None
    except (MemoryError, BadImageError):
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise BadImageError(f"{name}: cannot decode the image: {error}") from None


def as_rgb(picture: Picture, decoding: Decoding = "viewer") -> Picture:
    """Loads an opened image and converts it to 8-bit RGB by the rules of `decoding`. Ignores colour profiles."""
    picture.load()
    orientation = orientation_of(picture) if decoding == "viewer" else AS_STORED
    if decoding == "unscaled" and picture.mode.startswith("I"):
        # Pillow's conversion clips 16-bit values to 255 instead of scaling them.
        picture = picture.convert("I").point(lambda value: value * (1 / 257) + 0.5)
    elif decoding != "unscaled" and bit_depth.is_deep_grey(picture):
        picture = bit_depth.scaled(np.asarray(picture))
    elif decoding == "viewer" and picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = orientation.upright(picture if picture.mode == "RGB" else picture.convert("RGB"))
    if orientation is not AS_STORED:
        picture.info = {}  # the copy still has the tag, and would be turned a second time
    return picture


@cache
def reads_heic() -> bool:
    """Registers pillow-heif's decoder if it is installed, and returns whether it is."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener()
    return True


def _formats_for(encoded: bytes) -> tuple[str, ...]:
    """The formats that Pillow may try for a file. The HEIC plugin is imported only once a file may need it."""
    return (*_FORMATS, "HEIF") if _may_be_heic(encoded) and reads_heic() else _FORMATS


def _may_be_heic(encoded: bytes) -> bool:
    return encoded[4:8] == b"ftyp"


def _why_unknown(encoded: bytes) -> str:
    if _may_be_heic(encoded) and not reads_heic():
        return HEIC_HINT
    return f"not an image that kilonet reads ({', '.join(_FORMATS)}, HEIC)" if encoded else "is empty"
