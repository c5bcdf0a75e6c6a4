"""Image files to RGB."""

import io
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from kilonet.errors import InputError

Picture = Image.Image
ImageSource = str | Path | Picture

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"})
# Naming the formats keeps a file with a false suffix away from decoders that run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


def decode(encoded: bytes, name: str) -> Picture:
    try:
        picture = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        picture.load()
    except UnidentifiedImageError:
        raise InputError(f"{name}: not an image that kilonet reads ({', '.join(_FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: cannot decode the image: {error}") from None
    return _as_rgb(picture)


def open_image(source: ImageSource) -> Picture:
    if isinstance(source, Picture):
        return _as_rgb(source)
    try:
        return decode(Path(source).read_bytes(), str(source))
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None


def _as_rgb(picture: Picture) -> Picture:
    if picture.mode.startswith("I;16"):
        # Pillow's conversion clips 16-bit values to 255 instead of scaling them.
        picture = picture.convert("I").point(lambda value: value * (1 / 257))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
