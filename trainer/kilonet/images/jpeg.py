"""Decodes no more of a JPEG than a crop needs: at 1/2, 1/4 or 1/8 scale, and only down to a given row."""

import struct
from dataclasses import dataclass

from PIL import Image

from kilonet.graph.tensor import ceil_div
from kilonet.images.decoding import MAX_PIXELS, BadImageError, Picture, opened
from kilonet.images.orientation import AS_STORED, Orientation, orientation_of

REDUCTIONS = (8, 4, 2, 1)

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_METADATA_MARKER = 0xE1  # EXIF or XMP
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")  # bits a sample, height, width and components
# Chroma is interpolated from its next row, which stands for two of the image's.
_CHROMA_ROWS = 2


@dataclass(frozen=True)
class Jpeg:
    """A JPEG file with the size from its header, which can be decoded in part."""

    encoded: bytes
    width: int
    height: int
    height_at: int  # the byte offset of the frame header's height field
    has_metadata: bool

    def orientation(self, name: str) -> Orientation:
        if not self.has_metadata:
            return AS_STORED
        with opened(self.encoded, name) as picture:
            return orientation_of(picture)

    def decode(self, name: str, reduction: int, rows: int) -> Picture:
        """Decodes at 1/`reduction` scale at least the first `rows` stored rows, counted at full scale.

        Their pixels are the same as if all rows were decoded.
        """
        rows = min(reduction * (ceil_div(rows, reduction) + _CHROMA_ROWS), self.height)
        # libjpeg skips whatever lies beyond the height that the header states.
        shortened = bytearray(self.encoded)
        shortened[self.height_at : self.height_at + 2] = rows.to_bytes(2)
        # Straight to Pillow's decoder: Image.open would parse the header in Python, for a sixth of a small file's time.
        picture = Image.new("RGB", (ceil_div(self.width, reduction), ceil_div(rows, reduction)), None)
        try:
            picture.frombytes(shortened, "jpeg", "RGB", "", reduction)
        except ValueError as error:
            raise BadImageError(f"{name}: cannot decode the image: {error}") from None
        return picture


def as_jpeg(encoded: bytes) -> Jpeg | None:
    """Parses the header of an 8-bit grey or colour JPEG within the pixel limit.

    Returns None for any other file. The caller then decodes it whole, which finds its faults.
    """
    if not encoded.startswith(_START) or not encoded.endswith(_END):
        return None
    offset, has_metadata = len(_START), False
    while offset + _SEGMENT.size + _FRAME.size < len(encoded):
        prefix, marker, length = _SEGMENT.unpack_from(encoded, offset)
        if prefix != 0xFF or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xDA:
            return None
        if marker in _FRAME_MARKERS:
            bits, height, width, components = _FRAME.unpack_from(encoded, offset + _SEGMENT.size)
            is_ordinary = bits == 8 and components in (1, 3) and 0 < width * height <= MAX_PIXELS
            return Jpeg(encoded, width, height, offset + _SEGMENT.size + 1, has_metadata) if is_ordinary else None
        has_metadata |= marker == _METADATA_MARKER
        offset += 2 + length
    return None
