"""Image files to RGB."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from kilonet.errors import InputError
from kilonet.text import read_limited

Picture = Image.Image
ImageSource = str | os.PathLike[str] | Picture

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
# 600 MB once decoded, and under the size at which Pillow itself refuses.
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
# Naming the formats keeps a file with a false suffix away from decoders that run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
# Python has one list of warning filters, and two threads that change it at once can leave every warning off.
_FILTERING = threading.RLock()


class BadImageError(InputError):
    """The fault lies in the file, so every process that reads it meets the same."""


def decode(encoded: bytes, name: str) -> Picture:
    with opened(encoded, name) as picture:
        return as_rgb(picture)


def open_image(source: ImageSource) -> Picture:
    if isinstance(source, str | os.PathLike):
        return decode(read_limited(Path(source), MAX_FILE_BYTES, "an image"), os.fspath(source))
    if not isinstance(source, Picture):
        raise InputError(
            f"an image should be a path or a Pillow image, not {type(source).__name__}; forward takes arrays"
        )
    if 0 in source.size:
        raise InputError(f"an image of {source.width} x {source.height} pixels is empty")
    try:
        return as_rgb(source)
    except (OSError, ValueError) as error:  # Pillow decodes its file only now
        raise InputError(f"{getattr(source, 'filename', '') or 'an image'}: cannot be decoded: {error}") from None


@contextmanager
def opened(encoded: bytes, name: str) -> Iterator[Picture]:
    """The picture with only its header read. What goes wrong in decoding it within the block is reported by name."""
    try:
        # Pillow warns of broken EXIF and the like, without the file's name, and none of it touches the pixels.
        with _FILTERING, warnings.catch_warnings(action="ignore"):
            picture = Image.open(io.BytesIO(encoded), formats=_FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise BadImageError(f"{name}: has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        problem = f"not an image that kilonet reads ({', '.join(_FORMATS)})" if encoded else "is empty"
        raise BadImageError(f"{name}: {problem}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise BadImageError(f"{name}: cannot decode the image: {error}") from None


def as_rgb(picture: Picture) -> Picture:
    """Decodes. As in torchvision, alpha is dropped, and EXIF's orientation and colour profiles are not applied."""
    picture.load()
    if picture.mode.startswith("I"):
        # Pillow's conversion clips 16-bit values to 255 instead of scaling them.
        picture = picture.convert("I").point(lambda value: value * (1 / 257) + 0.5)
    return picture if picture.mode == "RGB" else picture.convert("RGB")
