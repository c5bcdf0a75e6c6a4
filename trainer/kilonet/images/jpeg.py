"""Decodes no more of a JPEG than a crop needs: at 1/2, 1/4 or 1/8 scale, and only down to a given row."""

import struct
from dataclasses import dataclass

from kilonet.images.decoding import MAX_PIXELS, Picture, as_rgb, opened
from kilonet.images.orientation import AS_STORED, Orientation, orientation_of

REDUCTIONS = (8, 4, 2, 1)

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_METADATA_MARKER = 0xE1  # EXIF or XMP
_SEGMENT = struct.Struct(">BBH")
_FRAME_SIZE = struct.Struct(">HH")
# Chroma is interpolated from the row of blocks below.
_BLOCK_ROWS = 16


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
        rows = min(rows + _BLOCK_ROWS, self.height)
        # libjpeg skips whatever lies beyond the height that the header states.
        shortened = self.encoded[: self.height_at] + rows.to_bytes(2) + self.encoded[self.height_at + 2 :]
        with opened(shortened, name) as picture:
            picture.draft(None, (self.width // reduction, rows // reduction))
            return as_rgb(picture, "torchvision")


def as_jpeg(encoded: bytes) -> Jpeg | None:
    """Parses the header of an ordinary JPEG within the pixel limit.

    Returns None for any other file. The caller then decodes it whole, which finds its faults.
    """
    if not encoded.startswith(_START) or not encoded.endswith(_END):
        return None
    offset, has_metadata = len(_START), False
    while offset + _SEGMENT.size + 1 + _FRAME_SIZE.size < len(encoded):
        prefix, marker, length = _SEGMENT.unpack_from(encoded, offset)
        if prefix != 0xFF or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xDA:
            return None
        if marker in _FRAME_MARKERS:
            height_at = offset + _SEGMENT.size + 1
            height, width = _FRAME_SIZE.unpack_from(encoded, height_at)
            return Jpeg(encoded, width, height, height_at, has_metadata) if 0 < width * height <= MAX_PIXELS else None
        has_metadata |= marker == _METADATA_MARKER
        offset += 2 + length
    return None
